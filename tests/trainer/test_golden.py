"""Each family's loss curve and LoRA, against stored ones. A change that only moves code must keep them.

After a change that is meant to alter what is learned, run this file with WRITE_GOLDEN=1, and give the reason in the
commit message.
"""

import hashlib
import json
import math
import os
import zlib

import numpy as np
import pytest
import safetensors.numpy

from lorapod.formats.metrics import read_metrics
from tests.support import ROOT

_FILE = ROOT / "tests" / "fixtures" / "golden.json"
# CPUs round differently. Between vector and scalar kernels, the figures differ by under a quarter of these.
_LOSS_TOLERANCE = 1e-4  # relative
_DIGEST_TOLERANCE = 2e-3  # of the norm of what was learned
_PROJECTIONS = 8


def digest_of(path):
    """Summarise a LoRA so that rounding changes the figures only slightly.

    They are the norm of the weight changes, and their products with fixed patterns of +1 and -1.
    """
    tensors = safetensors.numpy.load_file(path)
    layout = [(key, tensor.shape) for key, tensor in sorted(tensors.items())]
    squares = 0
    projections = np.zeros(_PROJECTIONS)
    for key in sorted(key for key in tensors if "lora_A" in key):
        change = tensors[key.replace("lora_A", "lora_B")].astype(np.float64) @ tensors[key].astype(np.float64)
        signs = np.random.RandomState(zlib.crc32(key.encode())).randint(2, size=(_PROJECTIONS, change.size)) * 2 - 1
        squares += np.square(change).sum()
        projections += signs @ change.flatten()
    return {
        "keys": hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16],
        "norm": round(math.sqrt(squares), 6),
        "projections": projections.round(6).tolist(),
    }


@pytest.mark.parametrize(
    "key",
    [
        "flux_dev",
        "wan22_14b",
        "qwen_image",
        "qwen_image_edit_2509",
        "zimage",
        "krea2",
        "flux2_klein_4b",
        "flux3_klein",
        "qwen_image_21",
    ],
)
def test_training_gives_the_stored_losses_and_lora(run, key):
    train = {"switch_boundary_every": 2} if key == "wan22_14b" else {}
    done = run(key, full_prompts=True, steps=8, seed=1, learning_rate=0.003, train=train, save={"dtype": "float32"})
    losses = [round(loss, 6) for _, loss in read_metrics(done.outputs.metrics.read_bytes())["loss"]]
    digests = [digest_of(path) for path in done.outputs.saves()[None]]
    golden = json.loads(_FILE.read_text())
    if os.environ.get("WRITE_GOLDEN"):
        _FILE.write_text(json.dumps(golden | {key: {"losses": losses, "loras": digests}}, indent=1) + "\n")

    assert len(losses) == 8
    assert losses == pytest.approx(golden[key]["losses"], rel=_LOSS_TOLERANCE)
    for digest, stored in zip(digests, golden[key]["loras"], strict=True):
        allowed = _DIGEST_TOLERANCE * stored["norm"]
        assert digest["keys"] == stored["keys"]
        assert digest["norm"] == pytest.approx(stored["norm"], abs=allowed)
        assert digest["projections"] == pytest.approx(stored["projections"], abs=allowed)
