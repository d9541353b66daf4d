"""What the shared tests cannot see in FLUX.2 [klein]."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.flux3.encoders import Flux3ImageProcessor
from PIL import Image

from lorapod.config.schema import ModelOptions
from lorapod.data.items import Picture
from lorapod.data.views import Prompt
from lorapod.models import MODELS
from lorapod.models.spec import Canvas, ControlCapping
from lorapod_trainer.families import family_of
from tests.support import stock
from tests.support.intake import error_of
from tests.support.media import photo

KEY = "flux2_klein_4b"


def family_in(folder, model=MODELS[KEY]):
    paths = {name: folder / name for name in model.components}
    return family_of(model)(model, paths, ModelOptions(), torch.device("cpu"), torch.float32)


def control_pixels(family, path, count=1):
    """Return the first of `count` equal controls as the VAE gets it: (1, rgb, height, width)."""
    with Image.open(path) as image:
        pictures = [Picture(path, image.size)] * count
    view = family.control_views(pictures, (512, 512), (True, False)).for_vae[0]
    return torch.from_numpy(np.stack(view.read())).permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def test_empty_and_overlong_captions_are_encoded_as_the_stock_pipeline_does(tiny):
    captions = ["", "z " * 600]
    encoded = family_in(tiny(KEY)).load_text_encoder()([Prompt(caption) for caption in captions])
    expected, _ = stock.load_pipeline(tiny(KEY)).encode_prompt(captions)
    torch.testing.assert_close(torch.stack([text["sequence"] for text in encoded]), expected)


def test_the_encoders_unused_layers_and_head_are_not_loaded(tiny):
    family = family_in(tiny("flux2_klein_9b"))
    loaded = []

    def load(*args, load=family.load, **config):
        loaded.append(load(*args, **config))
        return loaded[-1]

    with mock.patch.object(family, "load", load):
        family.load_text_encoder()
    (encoder,) = loaded
    assert len(encoder.layers) == 27
    assert not hasattr(encoder, "lm_head")


@pytest.mark.parametrize("size", [(1500, 1100), (1024, 1024), (333, 205)])
def test_a_control_has_the_stock_pipelines_pixels_at_the_real_cap(tiny, size):
    path = photo(Path("control.bmp"), size)
    pipeline = stock.load_pipeline(tiny(KEY))
    with mock.patch.object(pipeline, "prepare_image_latents", side_effect=InterruptedError) as prepare:  # noqa: SIM117
        with pytest.raises(InterruptedError):
            pipeline(Image.open(path), prompt_embeds=torch.zeros(1, 1, 1), guidance_scale=1)
    (expected,) = prepare.call_args.kwargs["images"]
    torch.testing.assert_close(control_pixels(family_in(tiny(KEY)), path), expected)


@pytest.mark.parametrize(
    ("size", "count"), [((2500, 1700), 1), ((5000, 70), 1), ((333, 205), 1), ((40, 50), 1), ((1500, 1100), 2)]
)
def test_a_lone_control_on_a_canvas_has_the_pixels_that_flux_3_gives_it(size, count):
    capping = ControlCapping(lone_canvas=Canvas(area=4 * 1024**2, min_side=64, max_side=4096))
    model = replace(MODELS[KEY], controls=replace(MODELS[KEY].controls, capping=capping))
    path = photo(Path("control.bmp"), size)
    expected, _ = Flux3ImageProcessor().preprocess(Image.open(path), resize_mode="fill" if count == 1 else "crop")
    torch.testing.assert_close(control_pixels(family_in(Path(), model), path, count), expected)


@pytest.mark.parametrize(("tokens", "steps", "mu"), [(4096, 50, 2.02), (4096, 4, 2.29), (8192, 4, 1.84)])
def test_the_samplers_shift_depends_on_the_steps(tokens, steps, mu):
    shift = family_in(Path()).sampling_shift((1, 128, 1, tokens // 64, 64), steps)
    assert np.log(shift.factor) == pytest.approx(mu, abs=0.005)


def test_a_checkout_of_ai_toolkit_is_refused_before_any_download(monkeypatch, tmp_path):
    (tmp_path / "run.py").touch()
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(tmp_path))
    assert "needs lorapod's trainer" in error_of(KEY, "invalid_request")
