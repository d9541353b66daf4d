"""Pictures whose files say how to show them, and flawed files that viewers show in full."""

import io
import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from lorapod.client.upload.clean_picture import clean_picture
from lorapod.data.media import images
from tests.support.media import PLACE, located_exif, photo

ORANGE = (204, 77, 51)

ORANGE_FROM_P3 = (222, 64, 37)  # as FFmpeg's scaler converts it


def shown(path):
    """Read a picture, and check that its probe and the client's clean copy agree with it."""
    image = images.read_image(path)
    assert images.probe_picture(path, 10**8).size == image.size
    copy = path.with_name("copy")
    copy.write_bytes(clean_picture(path))
    assert PLACE not in copy.read_bytes()
    assert images.read_image(copy).tobytes() == image.tobytes()
    return image


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(row, *chunks, depth=8, colour_type=2):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


def deep(*signals):
    return struct.pack(f">{len(signals)}H", *(round(65535 * signal) for signal in signals))


def cicp(primaries, transfer, full_range=1):
    return chunk(b"cICP", bytes([primaries, transfer, 0, full_range]))


def chrm(*values):
    return chunk(b"cHRM", struct.pack(">8I", *(round(100_000 * value) for value in values)))


LINEAR = chunk(b"gAMA", struct.pack(">I", 100_000))
USUAL_GAMMA = chunk(b"gAMA", struct.pack(">I", 45455))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PQ_PROFILE = PROFILE + b"cicp" + bytes([0, 0, 0, 0, 9, 16, 0, 1])
PNGS = {
    "Display P3": (png(bytes(ORANGE), cicp(12, 13)), ORANGE_FROM_P3),
    "P3 by cHRM": (
        png(bytes(ORANGE), USUAL_GAMMA, chrm(0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)),
        ORANGE_FROM_P3,
    ),
    "an impossible cHRM": (png(bytes(ORANGE), chrm(*[0] * 8)), ORANGE),
    "the usual gamma": (png(bytes([10] * 3), USUAL_GAMMA), (10, 10, 10)),
    "linear": (png(bytes([128] * 3), LINEAR), (188, 188, 188)),
    "linear shadows in 16 bits": (png(deep(0.003), LINEAR, depth=16, colour_type=0), (10, 10, 10)),
    "linear and half transparent": (png(bytes([128] * 4), LINEAR, colour_type=6), (221, 221, 221)),
    "sRGB overrides gAMA": (png(bytes(ORANGE), LINEAR, chunk(b"sRGB", b"\0")), ORANGE),
    "a damaged gAMA": (png(bytes(ORANGE), LINEAR[:-1] + b"?"), ORANGE),
    "PQ": (png(deep(0.58, 0.58, 0.58), cicp(9, 16), depth=16), (248, 248, 248)),
    "PQ by a profile": (
        png(deep(0.58, 0.58, 0.58), chunk(b"iCCP", b"PQ\0\0" + zlib.compress(PQ_PROFILE)), depth=16),
        (248, 248, 248),
    ),
    "HLG": (png(deep(0.38, 0.38, 0.38), cicp(9, 18), depth=16), (100, 100, 100)),
    "limited range": (png(bytes([16, 16, 235]), cicp(1, 13, 0)), (0, 0, 255)),
    "a transparent colour in 16 bits": (
        png(deep(0.3, 0.2, 0.1), chunk(b"tRNS", deep(0.3, 0.2, 0.1)), depth=16),
        (255, 255, 255),
    ),
    "a transparent grey in 4 bits": (png(b"\x50", chunk(b"tRNS", b"\0\5"), depth=4, colour_type=0), (255, 255, 255)),
    "no IEND": (png(bytes(ORANGE))[:-12], ORANGE),
    "bytes after IEND": (png(bytes(ORANGE)) + PLACE, ORANGE),
    "a wrong checksum on text": (png(bytes(ORANGE), chunk(b"tEXt", b"a\0" + PLACE)[:-1] + b"?"), ORANGE),
    "text that is cut off": (png(bytes(ORANGE))[:-12] + chunk(b"tEXt", b"a\0" + 2 * PLACE)[:-9], ORANGE),
    "40 MB of text": (png(bytes(ORANGE), chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(40 * 10**6), 1))), ORANGE),
    "a short pHYs": (png(bytes(ORANGE), chunk(b"pHYs", b"\0")), ORANGE),
    "damaged EXIF": (png(bytes(ORANGE), chunk(b"eXIf", PLACE)), ORANGE),
}


@pytest.mark.parametrize("case", PNGS)
def test_a_pngs_chunks(tmp_path, case):
    data, colour = PNGS[case]
    (tmp_path / "a.png").write_bytes(data)
    assert shown(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx(colour, abs=2)


def write_heic(path, signals, primaries, transfer):
    pixels = np.full((64, 64, 3), np.multiply(signals, 65535), "<u2")
    tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (64, 64), pixels.tobytes()).save(path, quality=95, full_range_flag=1, **tags)


def write_avif(path, signals, primaries, transfer):
    frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), np.multiply(signals, 65535), np.uint16), format="rgb48le")
    with av.open(str(path), "w", "avif") as container:
        stream = container.add_stream("libsvtav1", rate=1, width=64, height=64, options={"crf": "1", "preset": "10"})
        context = stream.codec_context
        context.pix_fmt = "yuv420p10le"
        context.color_primaries, context.color_trc, context.colorspace, context.color_range = primaries, transfer, 9, 1
        container.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range=1)))
        container.mux(stream.encode())


@pytest.mark.parametrize("write", [write_heic, write_avif])
@pytest.mark.parametrize(
    ("signals", "primaries", "transfer", "colour"),
    [
        ((0.58,) * 3, 9, 16, (248,) * 3),  # BT.2408's diffuse white
        ((0.75,) * 3, 9, 18, (248,) * 3),
        ((0.8, 0.3, 0.2), 12, 13, ORANGE_FROM_P3),
        ((0.5,) * 3, 1, 8, (188,) * 3),
        ((0.8, 0.3, 0.2), 1, 1, ORANGE),
    ],
)
def test_a_heif_files_colour_tags(tmp_path, write, signals, primaries, transfer, colour):
    write(tmp_path / "a", signals, primaries, transfer)
    assert shown(tmp_path / "a").getpixel((32, 32)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(("orientation", "size", "blue"), [(1, (40, 20), (2, 2)), (6, (20, 40), (17, 2))])
def test_an_avif_is_cropped_and_then_turned_once(tmp_path, orientation, size, blue):
    image = Image.new("RGB", (64, 48), "red")
    image.paste("lime", (16, 8, 56, 28))
    image.paste("blue", (16, 8, 24, 16))
    # The crop takes the place of a profile of the same length.
    options = {"quality": 100, "subsampling": "4:4:4", "exif": located_exif(orientation), "icc_profile": b"?" * 28}
    aperture = b"clap" + struct.pack(">8i", 40, 1, 20, 1, 8, 2, -6, 1)
    data = bytearray(encoded(image, "avif", **options).replace(b"colrprof" + b"?" * 28, aperture))
    start = data.index(b"ipma") + 15
    data[start + 3] |= 0x80  # A crop must be marked as essential.
    (tmp_path / "a.avif").write_bytes(data)
    result = shown(tmp_path / "a.avif")
    assert result.size == size
    assert result.getchannel("R").getextrema()[1] < 10
    assert result.getpixel(blue) == pytest.approx((0, 0, 255), abs=3)


def test_premultiplied_alpha(tmp_path):
    pixels = np.full((64, 64, 4), (100, 0, 0, 128), np.uint8)
    pillow_heif.from_bytes("RGBa", (64, 64), pixels.tobytes()).save(tmp_path / "a.heic", quality=95)
    assert shown(tmp_path / "a.heic").getpixel((9, 9)) == pytest.approx((227, 127, 127), abs=3)


@pytest.mark.parametrize(("index", "colour"), [("R03", (235, 76, 46)), ("R98", ORANGE)])
def test_a_cameras_adobe_rgb_without_a_profile(tmp_path, index, colour):
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: index}}
    Image.new("RGB", (16, 16), ORANGE).save(tmp_path / "a.jpg", quality=100, exif=exif)
    assert shown(tmp_path / "a.jpg").getpixel((0, 0)) == pytest.approx(colour, abs=2)


def with_segment(marker, content):
    return lambda data: data[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content + data[2:]


EMPTY_RESOLUTION = b"Exif\0\0II*\0" + struct.pack("<IH" + 2 * "HHII" + "I", 8, 2, 0x11A, 2, 1, 0, 0x128, 3, 1, 2, 0)
JPEG_FLAWS = {
    "no end marker": lambda data: data[:-2],
    "half an end marker": lambda data: data[:-1],
    "other bytes for an end marker": lambda data: data[:-2] + 9 * PLACE,
    "a second picture for an end marker": lambda data: data[:-2] + data,
    "bytes after the end": lambda data: data + PLACE,
    "bytes between segments": lambda data: data.replace(b"\xff\xdb", PLACE + b"\xff\xdb", 1),
    "a short profile": with_segment(0xE2, b"ICC_PROFILE\0"),
    "a damaged profile": with_segment(0xE2, b"ICC_PROFILE\0\1\1damaged"),
    "a short Adobe segment": with_segment(0xEE, b"Adobe"),
    "damaged EXIF": with_segment(0xE1, b"Exif\0\0" + PLACE),
    "an empty resolution in EXIF": with_segment(0xE1, EMPTY_RESOLUTION),
}
JPEG_KINDS = [{}, {"progressive": True}, {"optimize": True, "restart_marker_rows": 1}]


@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
@pytest.mark.parametrize("case", JPEG_FLAWS)
def test_a_whole_jpeg_is_read(tmp_path, case, options):
    whole = photo(tmp_path / "a.png", (160, 128))
    data = encoded(Image.open(whole), "jpeg", **options)
    (tmp_path / "a.jpg").write_bytes(JPEG_FLAWS[case](data))
    assert shown(tmp_path / "a.jpg").tobytes() == Image.open(io.BytesIO(data)).tobytes()


def test_a_repaired_jpeg_is_still_turned_upright(tmp_path):
    data = encoded(Image.new("RGB", (32, 16)), "jpeg", progressive=True, exif=located_exif(6))
    (tmp_path / "a.jpg").write_bytes(data[:-2])
    assert shown(tmp_path / "a.jpg").size == (16, 32)


@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
def test_a_jpeg_that_lacks_pixels_is_refused(tmp_path, options):
    data = encoded(Image.open(photo(tmp_path / "a.png", (160, 128))), "jpeg", quality=95, **options)
    for length in (100, data.rindex(b"\xff\xc4"), data.rindex(b"\xff\xda"), len(data) // 2, -100, -8):
        (tmp_path / "a.jpg").write_bytes(data[:length])
        with pytest.raises(OSError, match=r"truncated|cut off"):
            images.probe_picture(tmp_path / "a.jpg", 10**8)


@pytest.mark.parametrize(("suffix", "options"), [("png", {}), ("tif", {"compression": "tiff_lzw"})])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_another_file_that_lacks_pixels_is_refused(tmp_path, suffix, options):
    path = tmp_path / f"a.{suffix}"
    Image.open(photo(tmp_path / "a.bmp")).save(path, **options)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(OSError, match=r"truncated|cut off"):
        images.probe_picture(path, 10**8)


@pytest.mark.parametrize("kind", ["MPO", "TIFF"])
def test_a_file_of_several_pictures_gives_its_first(tmp_path, kind):
    """A photo with an HDR gain map is such a file, and its first picture is the SDR one."""
    Image.new("RGB", (32, 16), ORANGE).save(tmp_path / "a", kind, save_all=True, append_images=[Image.new("L", (8, 8))])
    assert shown(tmp_path / "a").getpixel((31, 15)) == pytest.approx(ORANGE, abs=2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "BMP", "AVIF", "TIFF"])
def test_bytes_after_the_end_are_ignored(tmp_path, kind):
    data = encoded(Image.new("RGB", (16, 16), ORANGE), kind)
    (tmp_path / "a").write_bytes(data.removesuffix(b";") + PLACE)  # the GIF also loses its trailer
    assert shown(tmp_path / "a").getpixel((0, 0)) == pytest.approx(ORANGE, abs=3)
