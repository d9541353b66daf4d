"""Clips whose files say how to show them."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext
from PIL import Image, ImageCms

from lorapod.data.media import video

ORANGE = (204, 77, 51)
T = Image.Transpose


def marked():
    """A picture that every turn and mirror changes."""
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 32, 16))
    return image


def write(path, image, codec="libx264", pixels="yuv444p", *, matrix=None, options=None, prepare=None, **tags):
    frame = av.VideoFrame.from_ndarray(np.asarray(image), format="rgba" if image.mode == "RGBA" else "rgb24")
    frame = frame.reformat(format=pixels, dst_colorspace=matrix, dst_color_range=tags.get("color_range", 1))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=16, width=image.width, height=image.height, options=options or {})
        stream.pix_fmt = pixels
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        for index in range(3):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def last_frame(path):
    (frame,) = video.read_frames(path, [2])
    assert video.probe_clip(path, 10**7).size == frame.size
    return frame


def assert_shows(path, expected):
    frame = last_frame(path)
    assert frame.size == expected.size
    assert np.abs(np.asarray(frame).astype(int) - np.asarray(expected)).mean() < 4


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_all_eight_orientations(tmp_path, suffix, mirrored, degrees):
    path = tmp_path / f"a.{suffix}"
    write(path, marked(), prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    turned = marked().rotate(degrees, expand=True)
    assert_shows(path, turned.transpose(T.FLIP_LEFT_RIGHT) if mirrored else turned)


@pytest.mark.parametrize(("box", "offset"), [(b"tkhd", 44), (b"mvhd", 40)])
def test_a_matrix_that_stretches_and_mirrors(tmp_path, box, offset):
    path = write(tmp_path / "a.mp4", marked())
    data = bytearray(path.read_bytes())
    struct.pack_into(">i", data, data.index(box) + offset, -2 << 16)
    path.write_bytes(data)
    assert_shows(path, marked().resize((128, 32)).transpose(T.FLIP_LEFT_RIGHT))


def test_an_orientation_that_only_the_first_frame_states(tmp_path):
    with av.open(str(write(tmp_path / "a.mp4", marked()))) as source, av.open(str(tmp_path / "b.mp4"), "w") as target:
        stream = source.streams.video[0]
        copy = target.add_stream_from_template(stream)
        insert = BitStreamFilterContext("h264_metadata=display_orientation=insert:rotate=90", stream, copy)
        for packet in source.demux(stream):
            for filtered in insert.filter(packet if packet.size else None):
                filtered.time_base = stream.time_base
                filtered.stream = copy
                target.mux(filtered)
    assert_shows(tmp_path / "b.mp4", marked().transpose(T.ROTATE_90))


def test_a_clean_aperture_is_cropped_before_the_turn(tmp_path):
    path = write(tmp_path / "a.mov", marked(), prepare=lambda stream: stream.set_display_rotation(90))
    data = bytearray(path.read_bytes())
    aperture = struct.pack(">I4s8i", 40, b"clap", 40, 1, 20, 1, -4, 1, 2, 1)
    start = data.rindex(b"moov") - 4
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        position = data.index(box, start) - 4
        struct.pack_into(">I", data, position, int.from_bytes(data[position : position + 4]) + len(aperture))
    position = data.index(b"avcC", start) - 4
    path.write_bytes(data[:position] + aperture + data[position:])
    assert_shows(path, marked().crop((8, 8, 48, 28)).transpose(T.ROTATE_90))


def test_a_matroska_crop(tmp_path):
    path = write(tmp_path / "a.mkv", marked(), color_primaries=1, color_trc=1, colorspace=6, color_range=1)
    data = path.read_bytes()
    # The crop takes the place of the Colour element, and a Void element fills the rest.
    start = data.index(b"\x55\xb0", data.index(b"\xb0\x81\x40"))
    length = 3 + data[start + 2] - 0x80
    crop = b"\x54\xcc\x81\x08\x54\xbb\x81\x04\x54\xdd\x81\x10"
    void = bytes([0xEC, 0x80 + length - len(crop) - 2]).ljust(length - len(crop), b"\0")
    path.write_bytes(data[:start] + crop + void + data[start + length :])
    assert_shows(path, marked().crop((8, 4, 48, 32)))


@pytest.mark.parametrize(
    ("size", "matrix", "tags", "colour"),
    [
        ((64, 32), "ITU601", {}, ORANGE),
        ((1280, 32), "ITU709", {}, ORANGE),
        ((1280, 32), "ITU601", {"colorspace": 6}, ORANGE),
        ((64, 32), "ITU709", {"colorspace": 1, "color_range": 2, "color_primaries": 1, "color_trc": 1}, ORANGE),
        ((64, 32), "ITU709", {"colorspace": 1, "color_primaries": 12, "color_trc": 13}, (222, 64, 37)),
        ((64, 32), "BT2020", {"colorspace": 9, "color_primaries": 9, "color_trc": 13}, (249, 21, 37)),
        ((64, 32), "ITU709", {"colorspace": 1, "color_trc": 8}, (231, 149, 124)),
    ],
)
def test_colour_tags_and_what_players_assume_without_them(tmp_path, size, matrix, tags, colour):
    path = write(tmp_path / "a.mp4", Image.new("RGB", size, ORANGE), matrix=matrix, options={"qp": "0"}, **tags)
    assert last_frame(path).getpixel((9, 9)) == pytest.approx(colour, abs=4)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.webm", "libvpx", "yuva420p"), ("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "prores_ks", "yuva444p10le")],
)
def test_transparency_becomes_white(tmp_path, name, codec, pixels):
    image = Image.new("RGBA", (64, 32), (*ORANGE, 0))
    image.paste((*ORANGE, 255), (0, 0, 32, 32))
    options = {"auto-alt-ref": "0"} if "vpx" in codec else {}
    frame = last_frame(write(tmp_path / name, image, codec, pixels, options=options))
    assert frame.getpixel((8, 8)) == pytest.approx(ORANGE, abs=4)
    assert frame.getpixel((56, 8)) == pytest.approx((255, 255, 255), abs=2)


def test_an_interlaced_frame_shows_one_moment(tmp_path):
    fields = np.full((32, 64, 3), 40, np.uint8)
    fields[1::2] = 200
    path = write(tmp_path / "a.mp4", Image.fromarray(fields), options={"x264-params": "interlaced=1", "qp": "4"})
    assert np.ptp(np.asarray(last_frame(path))) < 8


def test_the_codecs_own_crop_counts_on_every_side(tmp_path):
    path = write(tmp_path / "a.mp4", marked(), options={"x264-params": "crop-rect=10,4,2,6"})
    assert_shows(path, marked().crop((10, 4, 62, 26)))


def test_png_frames_are_shown_through_their_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    renamed = red_and_blue_swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.new("RGB", (64, 32), ORANGE).save(tmp_path / "a.png", icc_profile=renamed)
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", rate=16, width=64, height=32)
        stream.pix_fmt = "rgb24"
        for index in range(3):
            packet = av.Packet((tmp_path / "a.png").read_bytes())
            packet.stream = stream
            packet.pts = packet.dts = index
            packet.time_base = Fraction(1, 16)
            packet.is_keyframe = True
            container.mux(packet)
    assert_shows(tmp_path / "a.mov", Image.new("RGB", (64, 32), ORANGE[::-1]))


def test_colours_that_cannot_be_converted_are_named(tmp_path):
    path = write(tmp_path / "a.mp4", marked(), options={"x264-params": "colormatrix=YCgCo"})
    with pytest.raises(ValueError, match="stored as YCgCo"):
        video.probe_clip(path, 10**7)
