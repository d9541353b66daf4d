import functools
import os

import pytest

from lorapod.models import MODELS
from tests.support import stub_gpu
from tests.support.runpod_queue import RunPodQueue

# With this many, activations are most of the memory in use, and checkpointing them saves most of that.
BLOCKS = 8
# No kernel runs on the stub, so time spent on making kernels fast is wasted.
QUICK_COMPILE = {"STUB_GPU_AUTOTUNE": "0", "DISABLE_PTXAS_OPT": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@pytest.fixture(scope="session")
def deep_tiny(tmp_path_factory):
    """Model key -> the diffusers folder of a tiny model with many blocks."""

    @functools.cache
    def build(key):
        from tests.support.tiny import build_model

        model = MODELS[key]
        kinds = len(model.spec.architecture(model.stock_config).kinds)
        return build_model(key, tmp_path_factory.mktemp(key), BLOCKS // kinds)

    return build


@pytest.fixture(scope="session")
def tiny_captioner(tmp_path_factory):
    from tests.support.tiny import build_captioner

    return build_captioner(tmp_path_factory.mktemp("captioner"))


@pytest.fixture
def send_to_worker(tmp_path):
    """Start a worker on the stub, send it one request through the runpod SDK, and return the output."""

    def send(gpu, request, usable_bytes=None):
        log = tmp_path / "worker.log"
        variables = os.environ | stub_gpu.environment(gpu, usable_bytes) | QUICK_COMPILE
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")
        variables["LORAPOD_STANDBY"] = "0"  # No other job follows.
        with RunPodQueue() as queue, queue.worker(log, variables):
            queue.submit("job", request)
            result = queue.result("job", seconds=900)
        assert result.get("error") is None
        assert [line for line in log.read_text().splitlines() if "stub GPU:" in line] == []  # It names illegal calls.
        return result["output"]

    return send
