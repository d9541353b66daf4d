"""Generating on a GPU, with tiny models."""

from pathlib import Path

import numpy as np
import pytest

from lorapod.models import MODELS
from tests.support.generation import pixels_of
from tests.support.media import photo
from tests.support.swapping_on_gpu import swap_loras
from tests.support.tiny import build_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("key", MODELS)
def test_a_swap_leaves_neither_memory_nor_a_trace_in_the_next_picture(key, tmp_path):
    model = MODELS[key]
    controls = (photo(Path("control.png"), (96, 64)),) if model.controls or model.starts_from_picture else ()

    pictures = swap_loras(key, build_model(key, tmp_path / "model", blocks=4), controls=controls)

    first, second, third = map(pixels_of, pictures)
    assert np.array_equal(first, third)
    assert not np.array_equal(first, second)
