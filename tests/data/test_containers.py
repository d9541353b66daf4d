"""Whole files that players open are read, and any frame can be reached without decoding all before it."""

import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lorapod.data.media import video
from tests.support.footage import shot, write_video
from tests.support.intake import error_of, inspect

MANY = 10**6


def items(key="wan21_1b", **params):
    found = inspect(key, dataset_path="data", **params)["dataset"]
    return [(item["file"], item["frames"]) for item in found["items"]]


def test_containers_are_known_by_their_content():
    kinds = {
        "a.ts": ("mpegts", "libx264"),
        "b.mp4": ("mpegts", "libx264"),
        "c.mts": ("mpegts", "mpeg2video"),
        "d.m2ts": ("mpegts", "libx264"),
        "e.mpg": ("mpeg", "mpeg2video"),
        "f.bin": ("vob", "mpeg2video"),
        "g.mxf": ("mxf", "mpeg2video"),
        "h.ogv": ("ogg", "libvpx"),
        "i.h264": ("h264", "libx264"),
        "i2.264": ("h264", "libx264"),
        "i3.nut": ("nut", "libx264"),
    }
    for name, (container, codec) in kinds.items():
        write_video(Path("data", name), shot(0, 10), codec, fps=25, container=container)
    write_video(Path("data/j.mp4"), shot(0, 7), muxer={"movflags": "frag_keyframe+empty_moov"}, g=3)
    for name in ("code.ts", "code.mts"):
        Path("data", name).write_text("// " + "G" * 3000)

    assert items(num_frames=5) == [(name, 5) for name in (*kinds, "j.mp4")]


def lengthen_last(packets):
    packets[-1].duration = 160
    return packets


@pytest.mark.parametrize(
    ("name", "options", "frames"),
    [
        ("late.mkv", {"pts": range(1600, 1632)}, 32),
        ("late.ts", {"pts": range(1600, 1632)}, 32),
        ("edit list.mp4", {"pts": range(-4, 28)}, 28),
        ("jump.ts", {"pts": [*range(16), *range(9000, 9016)], "bf": 0}, 32),
        ("no keyframe.ts", {"g": 8, "bf": 0, "sc_threshold": 0, "edit": lambda packets: packets[3:]}, 24),
        ("no keyframe.mkv", {"codec": "libvpx", "g": 8, "keyint_min": 8, "edit": lambda packets: packets[3:]}, 24),
        ("long last frame.mp4", {"bf": 0, "edit": lengthen_last}, 32),
    ],
)
def test_odd_timing_is_read_as_a_player_reads_it(name, options, frames):
    clip = video.probe_clip(write_video(Path(name), shot(0, 32), **options), MANY)
    assert clip.times == pytest.approx([index / 16 for index in range(frames)], abs=0.001)


def test_a_recording_that_stops_inside_a_frame_keeps_the_whole_ones():
    path = write_video(Path("a.ts"), shot(0, 20), "mpeg2video", fps=25, g=1)
    path.write_bytes(path.read_bytes()[:-500])
    assert len(video.probe_clip(path, MANY).times) == 19


def test_sound_with_a_cover_picture_is_refused_as_such():
    Path("data").mkdir()
    with av.open("data/song.mp4", "w") as file:
        cover = file.add_stream("png")
        cover.width, cover.height, cover.pix_fmt = 32, 32, "rgb24"
        cover.disposition = av.stream.Disposition.attached_pic.value
        sound = file.add_stream("aac", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux(cover.encode(av.VideoFrame(32, 32, "rgb24")) + cover.encode() + sound.encode(silence) + sound.encode())
    assert "only a cover picture" in error_of("wan21_1b", dataset_path="data", num_frames=5)


def test_a_change_of_shape_is_a_cut():
    parts = [write_video(Path("part.ts"), shot(0, 10, size=size)).read_bytes() for size in ((96, 64), (64, 64))]
    Path("data").mkdir()
    Path("data/a.ts").write_bytes(b"".join(parts))
    found = inspect("wan21_1b", dataset_path="data", num_frames=9)["dataset"]["items"]
    assert [(item["width"], item["frames"]) for item in found] == [(96, 9), (64, 9)]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "open-gop=1"}),
        ("a.ts", "libx264", {}),
        ("twice.ts", "libx264", {}),
        ("a.mkv", "libx264", {}),
        ("a.avi", "mpeg4", {"bf": 2}),
        ("a.mpg", "mpeg2video", {"bf": 2}),
    ],
)
def test_late_frames_are_the_same_as_in_a_decode_from_the_start(name, codec, options):
    path = write_video(Path(name), shot(0, 200), codec, fps=25, g=20, **options)
    if name == "twice.ts":  # its clock starts again
        path.write_bytes(path.read_bytes() + write_video(Path("b.ts"), shot(1, 200), fps=25, g=20).read_bytes())
    count = len(video.probe_clip(path, MANY).times)
    every = list(video.read_frames(path, range(count)))
    os.utime(path, (1, 1))  # as in the trainer, which has not scanned the file

    for first in range(121, count - 2, 13):
        assert list(video.read_frames(path, [first, first + 2])) == [every[first], every[first + 2]]


def test_a_late_frame_is_read_without_decoding_the_earlier_ones():
    path = write_video(Path("a.mp4"), shot(0, 200), g=20)
    video.probe_clip(path, MANY)
    (expected,) = video.read_frames(path, [190])
    stat = path.stat()
    with av.open(str(path)) as file:
        early = list(file.demux())[60]
    with path.open("r+b") as file:
        file.seek(early.pos)
        file.write(b"\xff" * early.size)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    assert list(video.read_frames(path, [190])) == [expected]
    with pytest.raises(ValueError, match="cut off or damaged"):
        list(video.read_frames(path, [100]))


def animation(path, durations, **options):
    path.parent.mkdir(exist_ok=True)
    first, *rest = (Image.new("RGB", (64, 64), (8 * n, 0, 0)) for n in range(len(durations)))
    first.save(path, save_all=True, append_images=rest, duration=durations, **options)
    return path


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.avif"])
def test_an_animation_is_a_clip_for_a_video_model_and_a_picture_for_others(name):
    path = animation(Path("data", name), [60, 130, 10, 60, 250], lossless=True, quality=100)
    clip = video.probe_clip(path, MANY)

    assert (*clip.times, clip.seconds) == pytest.approx((0, 0.06, 0.19, 0.29, 0.35, 0.6))
    shown = [round(frame.getpixel((0, 0))[0] / 8) for frame in video.read_frames(path, clip.by_time(9, 16))]
    assert shown == [0, 1, 1, 2, 2, 3, 4, 4, 4]
    assert items(num_frames=9) == [(name, 9)]
    assert items() == items("flux_dev") == [(name, 1)]


@pytest.mark.parametrize(("disposal", "left"), [(1, (255, 0, 0)), (2, (255, 255, 255))])
def test_a_gifs_frames_are_disposed_of_as_it_says(disposal, left):
    first, second = (Image.new("RGBA", (32, 32)) for _ in range(2))
    first.paste("red", (0, 0, 16, 32))
    second.paste("blue", (16, 0, 32, 32))
    first.save("a.gif", save_all=True, append_images=[second], disposal=disposal, optimize=False)
    (frame,) = video.read_frames(Path("a.gif"), [1])
    assert (frame.getpixel((4, 4)), frame.getpixel((20, 4))) == (left, (0, 0, 255))


def test_an_apngs_still_for_old_viewers_is_not_played():
    first, *rest = (Image.new("RGB", (32, 32), colour) for colour in ("blue", "red", "lime"))
    first.save("a.png", save_all=True, append_images=rest, default_image=True, duration=100)
    assert [frame.getpixel((0, 0)) for frame in video.read_frames(Path("a.png"), [0, 1])] == [(255, 0, 0), (0, 255, 0)]


def test_a_gif_at_the_trained_rate_gives_each_frame_once(tmp_path):
    first, *rest = map(Image.fromarray, shot(0, 9))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[60, 70, 60, 60, 60, 70, 60, 60, 60])
    assert video.probe_clip(tmp_path / "a.gif", MANY).by_time(9, 16) == list(range(9))
