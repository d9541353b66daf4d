import random

import av
import numpy as np
import pytest

from lorapod.config.schema import DatasetConfig
from lorapod.config.trigger import caption_variants, with_trigger
from lorapod.data.media import video
from lorapod.models.sizes import bucket_size
from tests.support.media import clip


@pytest.mark.parametrize(
    ("size", "resolution", "multiple", "bucket"),
    [
        ((4000, 4000), 1024, 32, (1024, 1024)),
        ((4000, 3000), 1024, 32, (1152, 896)),
        ((1920, 1080), 632, 16, (832, 480)),
        ((320, 256), 1024, 32, (320, 256)),
        ((10000, 3), 64, 32, (128, 32)),
    ],
)
def test_bucket_sizes(size, resolution, multiple, bucket):
    assert bucket_size(size, resolution, multiple) == bucket


def test_any_picture_has_a_bucket_within_the_resolution():
    rng = random.Random(0)
    for _ in range(3000):
        size, resolution = (int(2 ** rng.uniform(0, 14)), int(2 ** rng.uniform(0, 14))), rng.randint(32, 2048)
        width, height = bucket_size(size, resolution, 32)
        assert 0 < width * height <= resolution**2
        assert width % 32 == height % 32 == 0


@pytest.mark.parametrize(
    ("caption", "trigger", "text"),
    [
        ("a cat", "sks", "sks a cat"),
        ("a sks cat", "sks", "a sks cat"),
        ("two desks", "sks", "sks two desks"),
        ("一只sks猫", "sks", "一只sks猫"),
        ("[name] and [trigger]", r"\1$", r"\1$ and \1$"),
        ("[trigger] cat", "", "cat"),
        ("", "sks", "sks"),
        ("a zo\xe9 cat", "zoe\u0301", "a zo\xe9 cat"),
    ],
)
def test_the_trigger_word(caption, trigger, text):
    assert with_trigger(caption, trigger) == text


def test_shuffled_and_dropped_parts_keep_the_trigger_word():
    shuffled = caption_variants("a, b,c", "t", DatasetConfig(folder_path="d", shuffle_tokens=True))
    assert len(set(shuffled)) > 2
    assert {"".join(sorted(variant)) for variant in shuffled} == {"".join(sorted("t a, b, c"))}
    assert set(caption_variants("a, t, c", "t", DatasetConfig(folder_path="d", token_dropout_rate=1))) == {"t"}


def taken(path, indices):
    return [round(frame.getpixel((0, 0))[0] / 8) for frame in video.read_frames(path, indices)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("fps", "frames"), [(16, [0, 1, 2, 3, 4]), (48, [0, 3, 6, 9, 12]), (24, [0, 1, 3, 4, 6]), (8, [0, 0, 1, 1, 2])]
)
def test_frames_are_taken_by_time_so_motion_keeps_its_speed(tmp_path, suffix, fps, frames):
    path = clip(tmp_path / f"a.{suffix}", frames=24, fps=fps, grey=lambda index: 8 * index)
    probed = video.probe_clip(path, 10**6)
    assert taken(path, probed.by_time(5, 16)) == frames
    assert probed.frames_at(16) == 24 * 16 // fps
    assert taken(path, probed.spread(5)) == [0, 6, 12, 17, 23]


def test_a_variable_frame_rate_is_taken_by_time(tmp_path):
    ticks = [0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 24, 32]  # of 1/64 s: first fast, then slow
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=64, options={"qp": "0"})
        stream.width = stream.height = 32
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 8 * index, np.uint8), format="rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    frames = video.probe_clip(tmp_path / "a.mp4", 10**6).by_time(9, 16)
    assert taken(tmp_path / "a.mp4", frames) == [0, 4, 8, 8, 9, 9, 10, 10, 11]


def one_frame(path, codec, pixel_format, frame, **context):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=16)
        stream.width, stream.height, stream.pix_fmt = 32, 32, pixel_format
        for name, value in context.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return next(video.read_frames(path, [0])).getpixel((16, 16))


@pytest.mark.parametrize(
    ("transfer", "signal", "grey"), [(18, 0.38, 100), (16, 0.38, 98), (18, 0.75, 248), (16, 0.58, 248)]
)
def test_hdr_is_tone_mapped(tmp_path, transfer, signal, grey):
    """BT.2408's grey card is 26 nits and its white 203: 0.38 and 0.75 in HLG, 0.38 and 0.58 in PQ."""
    frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), round(signal * 65535), np.uint16), format="rgb48le")
    found = one_frame(
        tmp_path / "a.mkv", "ffv1", "yuv420p10le", frame.reformat(format="yuv420p10le"), color_trc=transfer
    )
    assert found == pytest.approx((grey,) * 3, abs=3)


def test_colour_under_a_clips_transparency_is_never_seen(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((32, 32, 4), (255, 0, 0, 0), np.uint8), format="rgba")
    assert one_frame(tmp_path / "a.mov", "qtrle", "argb", frame) == (255, 255, 255)


def test_a_clip_that_was_cut_off_is_refused(tmp_path):
    path = clip(tmp_path / "a.mkv", frames=200, grey=lambda index: index * 37 % 256)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="cut off"):
        video.probe_clip(path, 10**6)


def test_a_playlist_is_not_followed(tmp_path):
    clip(tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(ValueError, match="playlist"):
        video.probe_clip(tmp_path / "list.mp4", 10**6)


def test_a_phones_rotated_clip_is_upright(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=16)
        stream.width, stream.height = 64, 32
        stream.set_display_rotation(-90)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:, :16] = 255  # the left edge, which a clockwise turn brings to the top
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    (frame,) = video.read_frames(tmp_path / "a.mp4", [0])
    assert frame.size == video.probe_clip(tmp_path / "a.mp4", 10**6).size == (32, 64)
    assert frame.getpixel((16, 2))[0] > 200
