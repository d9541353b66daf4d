import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from lorapod.data.media import images
from lorapod.data.media.flaws import Flaw
from tests.support.intake import inspect
from tests.support.media import photo

SIZE = (512, 512)


def blurred(image):
    return image.filter(ImageFilter.GaussianBlur(4))


def shaken(image):
    shifted = [np.roll(np.asarray(image), shift, axis=1) for shift in range(24)]
    return Image.fromarray(np.mean(shifted, axis=0).astype(np.uint8))


def before(background, image, side):
    background.paste(image.resize((side, side)), (200, 200))
    return background


def drawing(background, **style):
    image = Image.new("RGB", (2048, 2048), background)
    ImageDraw.Draw(image).ellipse((500, 500, 1500, 1400), **style)
    return image.resize(SIZE, Image.Resampling.LANCZOS)


def grain(level):
    return Image.fromarray(np.random.default_rng(0).normal(level, 4, (*SIZE, 3)).clip(0, 255).astype(np.uint8))


CASES = {
    "a photo": (lambda image: image, None),
    "a sharp subject before a blurred background": (lambda image: before(blurred(image), image, 128), None),
    "a small product on white": (lambda image: before(Image.new("RGB", SIZE, "white"), image, 96), None),
    "thin line art": (lambda _: drawing("white", outline="black", width=3), None),
    "flat colours": (lambda _: drawing("yellow", fill="blue"), None),
    "flat colours of one brightness": (lambda _: drawing((0, 130, 0), fill="red"), None),
    "a dim photo": (lambda image: image.point(lambda value: value // 4), None),
    "out of focus": (blurred, Flaw.BLURRED),
    "shaken": (shaken, Flaw.BLURRED),
    "white": (lambda _: Image.new("RGB", SIZE, "white"), Flaw.BLANK),
    "a lens cap": (lambda _: grain(8), Flaw.BLANK),
    "a speck": (lambda image: before(Image.new("RGB", SIZE, "white"), image, 20), Flaw.BLANK),
}


@pytest.mark.parametrize(("name", "side"), [("a.png", 512), ("a.jpg", 512), ("a.jpg", 1024)])
@pytest.mark.parametrize("case", CASES)
def test_only_blurred_and_blank_pictures_have_a_flaw(tmp_path, case, name, side):
    make, flaw = CASES[case]
    original = Image.open(photo(tmp_path / "photo.bmp", SIZE))
    make(original).resize((side, side), Image.Resampling.LANCZOS).save(tmp_path / name, quality=90, compress_level=1)
    assert images.probe_picture(tmp_path / name, 10**8).flaw == flaw


def test_inspect_names_them(tmp_path):
    blurred(Image.open(photo(tmp_path / "data/sharp.jpg", SIZE))).save(tmp_path / "data/soft.jpg")
    Image.new("RGBA", SIZE).save(tmp_path / "data/empty.png")
    warnings = inspect(dataset_path=str(tmp_path / "data"))["dataset"]["warnings"]
    assert "Blurred images teach the model to blur: soft.jpg." in warnings
    assert "Nearly blank images show the model almost nothing: empty.png." in warnings
