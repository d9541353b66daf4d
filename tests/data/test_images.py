import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from lorapod.data.media import images
from tests.support.media import photo


def read(image, path, kind=None, **options):
    image.save(path, kind, **options)
    shown = images.read_image(path)
    assert (shown.mode, images.probe_picture(path, 10**8).size) == ("RGB", shown.size)
    return np.asarray(shown).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "HEIF", "AVIF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_lossy_formats_are_upright_whatever_their_suffix(tmp_path, kind, orientation):
    pillow_heif.register_heif_opener()
    original, exif = Image.open(photo(tmp_path / "a.png", (640, 400), which=2)), Image.Exif()
    exif[0x0112] = orientation
    stored = original.transpose(Image.Transpose.ROTATE_90) if orientation == 6 else original
    shown = read(stored, tmp_path / "a.bmp", kind, quality=95, exif=exif.tobytes())
    assert np.abs(shown - np.asarray(original)).mean() < 4


GREYS = np.array([[0, 64, 128, 255]], np.uint8)


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.fromarray(GREYS), "png"),
        (Image.fromarray(GREYS).convert("LA"), "png"),
        (Image.fromarray(GREYS).convert("P"), "gif"),
        (Image.fromarray(GREYS).convert("CMYK"), "tif"),
        (Image.fromarray(GREYS).convert("RGB").convert("LAB"), "tif"),
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "png"),
        (Image.fromarray(GREYS.astype(">u2") * 257), "tif"),
        (Image.fromarray(GREYS.astype(np.int32) * 257), "tif"),
        (Image.fromarray(GREYS.astype(np.float32) / 255), "tif"),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_colour_modes_and_bit_depths(tmp_path, image, suffix):
    assert np.abs(read(image, tmp_path / f"a.{suffix}") - GREYS[..., None]).max() <= (2 if image.mode == "LAB" else 0)


def png(width, height, depth=8, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_an_odd_exif_tag_or_a_large_text_chunk_is_no_fault(tmp_path):
    """The resolution tag holds text here, which Pillow reads but cannot write again."""
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert read(Image.new("RGB", (4, 2)), tmp_path / "a.jpg", exif=exif).shape == (4, 2, 3)
    workflow = PngImagePlugin.PngInfo()
    workflow.add_text("workflow", "x" * 2**21, zip=True)
    assert read(Image.new("RGB", (4, 2)), tmp_path / "a.png", pnginfo=workflow).shape == (2, 4, 3)


def test_16_bit_colour(tmp_path):
    (tmp_path / "a.png").write_bytes(png(1, 1, 16, b"\0" + struct.pack(">3H", 257 * 10, 257 * 128, 65535)))
    assert images.read_image(tmp_path / "a.png").getpixel((0, 0)) == (10, 128, 255)


def test_the_size_limit_applies_before_anything_is_decoded(tmp_path):
    (tmp_path / "a.png").write_bytes(png(100_000, 100_000))
    with pytest.raises(images.TooLargeError, match="10000 megapixels, over the limit of 250"):
        images.probe_picture(tmp_path / "a.png", 250 * 10**6)


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored(tmp_path):
    """This profile is sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    assert ImageCms.getProfileDescription(io.BytesIO(profile)).startswith("Swap")
    for mode in ("RGB", "RGBA", "P"):
        image = Image.new("RGB", (2, 2), (204, 102, 0)).convert(mode)
        assert np.abs(read(image, tmp_path / "a.png", icc_profile=profile)[0, 0] - (0, 102, 204)).max() <= 1
    assert read(image, tmp_path / "a.png", icc_profile=b"damaged")[0, 0].tolist() == [204, 102, 0]


@pytest.mark.parametrize("hidden", [0, 90])
def test_colour_under_transparency_is_never_seen(tmp_path, hidden):
    palette = Image.new("P", (2, 2))
    palette.putpalette([hidden, 0, 0])
    cases = [
        (Image.new("RGBA", (2, 2), (hidden, 0, 0, 0)), {}),
        (Image.new("LA", (2, 2), (hidden, 0)), {}),
        (palette, {"transparency": 0}),
        (Image.new("RGB", (2, 2), (hidden, 0, 0)), {"transparency": (hidden, 0, 0)}),
        (Image.new("I;16", (2, 2), hidden), {"transparency": hidden}),
    ]
    for image, options in cases:
        assert (read(image, tmp_path / "a.png", **options) == 255).all(), image.mode
