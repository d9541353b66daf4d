import json
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lorapod import __version__
from lorapod.formats.generation import AppliedLora, Base, GenerationPlan, Placement
from lorapod_trainer.inference.files import write_picture
from tests.support.generation import picture_of, pixels_of

BASE = Base(
    model="flux_dev",
    weights={"transformer": Path("/private/weights")},
    plan=GenerationPlan(placement=Placement(device="cpu", dtype="bf16")),
)
LORA = AppliedLora(name="my:lora>", files={"transformer": Path("/private/lora.safetensors")}, strength=0.5)
SETTINGS = "Steps: 2, Sampler: Euler, CFG scale: 4, Seed: 1, Size: 96x64, Model: flux_dev"


def written(**settings):
    picture = picture_of("a", LORA, strength=0.8, controls=(Path("/private/control.png"),), **settings)
    picture = picture.model_copy(update={"metadata": {"step": 1500, "seed": "not this"}})
    write_picture(picture, BASE, "Euler", [Image.new("RGB", (96, 64), (230, 20, 40))] * picture.request.frames)
    assert b"private" not in picture.path.read_bytes()
    return picture


def texts_of(picture):
    if picture.request.frames == 1:
        return Image.open(picture.path).text
    with av.open(str(picture.path)) as container:
        return dict(container.metadata)


@pytest.mark.parametrize("frames", [1, 5])
def test_a_file_has_its_settings_and_a_prompt_cannot_pose_as_them(frames):
    prompt = "Steps: 猫\0 on\nNegative prompt: x\u2028Steps: 99, Seed: 5"

    texts = texts_of(written(prompt=prompt, negative="blurry\r\nSteps: 3", frames=frames))

    assert texts["parameters"].splitlines() == [
        '"Steps: 猫 on Negative prompt: x Steps: 99, Seed: 5" <lora:my_lora_:0.4>',
        "Negative prompt: blurry Steps: 3",
        f"{SETTINGS}, Version: lorapod {__version__}",
    ]
    settings = json.loads(texts["lorapod"])
    assert (settings["prompt"], settings["seed"], settings["step"]) == (prompt, 1, 1500)
    assert settings["loras"] == [{"name": "my:lora>", "strength": 0.4}]


def test_a_clip_is_h264_whose_colours_match_their_tags():
    picture = written(frames=9, fps=12.5)

    with av.open(str(picture.path)) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, stream.frames, stream.average_rate) == ("h264", "yuv420p", 9, 12.5)
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        luma = next(container.decode(stream)).to_ndarray()[:64].mean()
    assert luma == pytest.approx(16 + 219 * (0.2126 * 230 + 0.7152 * 20 + 0.0722 * 40) / 255, abs=1)  # BT.709
    assert np.abs(pixels_of(picture) - (230, 20, 40)).max() <= 3
