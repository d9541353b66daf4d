import contextlib
import functools
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lorapod.core.settings import SCORE_MODEL
from tests.support import OWN_ENVIRONMENT, ROOT, nvml
from tests.support.cloud import RunPod
from tests.support.cloud.machines import kill_all_with
from tests.support.hub import Hub
from tests.support.laptop import Laptop
from tests.support.s3 import S3Server
from tests.support.stores import KINDS, empty_store

_SETTINGS = ("LORAPOD_", "RUNPOD_", "HF_", "HUGGING", "AI_TOOLKIT", "AWS_", "XDG_", "SEED", "WANDB_", "DISCORD_")
_GUARD = ROOT / "tests" / "support" / "loopback"
runpy.run_path(str(_GUARD / "sitecustomize.py"))
# Read once, at import, by libraries in this process. The test processes already keep every core busy.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
# The tests start thousands of processes. Without cached bytecode, each would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
signal.signal(signal.SIGINT, signal.default_int_handler)  # started in the background, children would ignore Ctrl-C


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("long_but")) and item.callspec.id not in mark.args:
            item.add_marker("long")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hide the objects that exist before a test from the garbage collector.

    The trainer collects garbage between its phases. Each pass over the imported libraries would take 0.4 seconds.
    """
    gc.collect()
    gc.freeze()


def _python_path(start_folder: Path) -> str:
    """Return the PYTHONPATH that the test run was started with, and the loopback guard."""
    given = OWN_ENVIRONMENT.get("PYTHONPATH", "").split(os.pathsep)
    entries = [str(start_folder / entry) for entry in given if entry]  # Tests run in other folders.
    # Python runs only the first sitecustomize. The stub GPU's must stay first, and it runs the guard itself.
    guard = [] if "STUB_GPU" in OWN_ENVIRONMENT else [str(_GUARD)]
    return os.pathsep.join([*guard, *entries])


@pytest.fixture(autouse=True)
def _own_machine(request, tmp_path, monkeypatch):
    """An empty home, workspace and volume, no keys and no GPU."""
    for name in list(os.environ):
        if name.startswith(_SETTINGS):
            monkeypatch.delenv(name)
    if "gpu" not in request.keywords:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))  # the home on Windows
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LORAPOD_SCORE_MODEL", "off")
    monkeypatch.setenv("LORAPOD_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.setenv("LORAPOD_VOLUME", str(tmp_path / "volume"))
    monkeypatch.setenv("PYTHONPATH", _python_path(request.config.invocation_params.dir))
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield
    for number, handler in handlers.items():  # two workers in one process may end in any order
        signal.signal(number, handler)
    # Entry points that ran in this process set both up for good.
    os.environ.clear()
    os.environ.update(environment)
    for name in ("lorapod", "lorapod_trainer"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Model key -> the diffusers folder of a tiny model of that architecture."""

    @functools.cache
    def build(key):
        from tests.support.tiny import build_model

        return build_model(key, tmp_path_factory.mktemp(key))

    return build


def _downloaded(repo, *files):
    """Return the folder of a real model's files, which are downloaded once into the user's own cache."""
    code = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    output = subprocess.check_output([sys.executable, "-c", code, repo, *files], env=OWN_ENVIRONMENT, text=True)
    return Path(output.splitlines()[-1])


@pytest.fixture(scope="session")
def dinov2():
    """The folder of the real image encoder."""
    return _downloaded(SCORE_MODEL, "config.json", "model.safetensors")


@pytest.fixture(scope="session")
def t5_vocabulary():
    """The tokenizer of a small T5. FLUX.1's T5-XXL has the same vocabulary."""
    return _downloaded("google-t5/t5-small", "tokenizer.json") / "tokenizer.json"


@pytest.fixture
def scoring(dinov2, monkeypatch):
    """Turn scoring on, which the other tests do without."""
    monkeypatch.setenv("LORAPOD_SCORE_MODEL", str(dinov2))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield hub
        hub.resume.set()


@pytest.fixture
def model_site(monkeypatch):
    from lorapod.core.retries import RetryPolicy
    from tests.support.single_files import ModelSite

    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    monkeypatch.setattr("lorapod.sources.web.RETRIES", RetryPolicy(first_pause=0, longest_pause=0, tries=2))
    with ModelSite() as site:
        yield site


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture(params=KINDS)
def any_store(request, make_store):
    return make_store(request.param)


@pytest.fixture
def make_store(request, tmp_path, monkeypatch):
    """An empty store of some kind, which the worker's environment can reach."""
    with contextlib.ExitStack() as stack:

        def make(kind):
            server = request.getfixturevalue("s3_server") if kind == "s3" else None
            store = stack.enter_context(empty_store(kind, tmp_path / f"{kind}-store", server))
            for name, value in store.env.items():
                monkeypatch.setenv(name, value)
            return store

        yield make


@pytest.fixture
def cloud(tmp_path):
    (tmp_path / "runpod").mkdir()
    with RunPod(tmp_path / "runpod") as cloud:
        yield cloud
    for machine in cloud.machines:
        print(machine.disk.name, *(line for _, line in machine.lines), sep="\n")  # noqa: T201


@pytest.fixture
def laptop(request, tmp_path, cloud, make_store, monkeypatch):
    """With a store on S3, or of the kind that the test's parameter names."""
    yield Laptop(tmp_path / "laptop", cloud, make_store(getattr(request, "param", "s3")), monkeypatch)
    kill_all_with("LORAPOD_HOME", str(tmp_path / "laptop" / "state"))


@pytest.fixture
def gpu(monkeypatch):
    """A mocked H100, as NVML shows it."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return nvml.install(monkeypatch)
