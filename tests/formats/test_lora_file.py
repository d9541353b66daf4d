import numpy as np
import pytest
import safetensors.numpy

from lorapod.core.errors import JobError
from lorapod.formats.lora_file import verified_lora


def adapter_file(folder, values):
    path = folder / "adapter.safetensors"
    safetensors.numpy.save_file({key: np.full((2, 2), value, np.float16) for key, value in values.items()}, path)
    return path


@pytest.mark.parametrize(
    "values",
    [
        {"x.lora_A.weight": 1, "x.lora_B.weight": 1},
        {"x.lora_down.weight": 1, "x.lora_up.weight": 1},
        {"x.lokr_w1": 1, "x.lokr_w2": 1},
        {"x.lokr_w1": 1, "x.lokr_w2": 1, "x.alpha": np.inf},
        {"x.lokr_w1": 1, "x.lokr_w2_a": 1, "x.lokr_w2_b": 1, "y.lokr_w1": 1, "y.lokr_w2": 0},
        {"x.hada_w1_a": 1},
    ],
)
def test_a_trained_adapter_of_any_kind_passes(tmp_path, values):
    path = adapter_file(tmp_path, values)
    assert verified_lora(path)["bytes"] == path.stat().st_size


@pytest.mark.parametrize(
    "values",
    [
        {"x.lora_A.weight": 1, "x.lora_B.weight": -0.0, "x.alpha": 4},
        {"x.lora_A.weight": 1},
        {"x.lokr_w1": 1, "x.lokr_w2": 0, "x.alpha": 4},
        {"x.lokr_w1": 1, "x.lokr_w2_a": 1, "x.lokr_w2_b": 0},
        {"x.hada_w1_a": 0},
        {},
    ],
)
def test_an_adapter_without_any_effect_fails_only_as_a_final_result(tmp_path, values):
    path = adapter_file(tmp_path, values)
    assert verified_lora(path, must_have_learned=False)
    with pytest.raises(JobError, match="has learned nothing"):
        verified_lora(path)
