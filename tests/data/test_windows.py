"""A long video becomes clips, and they are the same items wherever the job runs."""

import copy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lorapod.client.upload.archive import pack_dataset
from lorapod.config.request import Params
from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.media import video
from lorapod.data.views import View
from lorapod.models import MODELS
from lorapod.run_state import fingerprint
from lorapod.worker.backends.upstream_dataset import export_datasets
from lorapod.worker.train.captions import stored_key
from tests.support.footage import shot, write_video
from tests.support.intake import prepared, unpacked
from tests.support.media import photo

FILM = Path("data/film.mp4")


def job_of(key="wan21_1b", dataset=None, **params):
    params = {"dataset_path": "data", "num_frames": 17, "config": {"datasets": [dataset or {}]}} | params
    return prepared(MODELS[key], Params(**params))


def items_of(*arguments, **params):
    return job_of(*arguments, **params).datasets[0].items


def film(**options):
    """Write scenes of 40, 12, 3 and 18 frames."""
    return write_video(FILM, shot(0, 40) + shot(1, 12) + shot(3, 3) + shot(2, 18), **options)


def test_a_video_is_cut_at_its_scenes_and_into_windows():
    film()
    assert [(item.name, item.frames, item.start, item.end) for item in items_of()] == [
        ("film@00m00.00s.mp4", tuple(range(17)), 0, 1.062),
        ("film@00m01.06s.mp4", tuple(range(17, 34)), 1.062, 2.125),
        ("film@00m02.50s.mp4", tuple(range(40, 49)), 2.5, 3.062),
        ("film@00m03.44s.mp4", tuple(range(55, 72)), 3.438, 4.5),
    ]


@pytest.mark.parametrize(("frames", "trained"), [(65, 33), (33, 33), (32, 17), (16, 9), (8, 5), (4, 1)])
def test_a_clip_under_two_windows_is_one_item_in_a_bucket_that_fits(frames, trained):
    write_video(FILM, shot(0, frames))
    (item,) = items_of(num_frames=33)
    assert (item.name, item.frames) == ("film.mp4", tuple(range(trained)))


def test_image_to_video_leaves_out_a_clip_with_no_motion_to_learn():
    film()
    write_video(Path("data/blink.mp4"), shot(0, 4))
    job = job_of("wan22_14b_i2v")
    assert len(job.datasets[0].items) == 4
    assert "at least 5 frames at 16 fps" in job.datasets[0].skipped[0]["reason"]


def test_black_and_frozen_stretches_are_not_trained():
    frames = [np.zeros((64, 96, 3), np.uint8)] * 20 + shot(0, 36)
    write_video(FILM, frames, pts=[*range(38), *range(100_000, 100_018)], bf=0)
    assert [item.frames[0] for item in items_of()] == [20, 38]


def test_the_settings_that_keep_a_video_whole_or_limit_its_clips():
    film()
    (start,) = items_of(dataset={"cut_videos": False})
    (spread,) = items_of(dataset={"shrink_video_to_frames": True})
    (limited,) = job_of(dataset={"max_clips_per_video": 2}).datasets

    assert (start.name, start.frames) == ("film.mp4", tuple(range(17)))
    assert (spread.name, spread.frames[0], spread.frames[-1]) == ("film.mp4", 0, 72)
    assert [item.frames[0] for item in limited.items] == [0, 40]
    assert "film.mp4 (4 clips)" in " ".join(limited.warnings)


@pytest.mark.parametrize("source", ["data", "data/film.mp4"])
def test_a_window_has_its_own_caption_or_else_the_videos(source):
    film().with_suffix(".txt").write_text("a film")
    Path("data/film@00m02.50s.txt").write_text("a cat")
    (dataset,) = job_of(dataset_path=source).datasets

    assert [item.caption for item in dataset.items] == ["a film", "a film", "a cat", "a film"]
    assert [item.caption_file for item in dataset.items] == [None, None, "film@00m02.50s.txt", None]
    assert not dataset.skipped


def test_validation_holds_out_whole_scenes():
    write_video(FILM, [frame for which in range(4) for frame in shot(which, 51, speed=3)])
    held_out = [item.frames[0] // 51 for item in items_of(validation={"holdout": 4}) if item.held_out]
    assert held_out == [held_out[0]] * 3


def test_a_worker_reads_the_packed_windows_as_the_same_job():
    size = (192, 128)
    scenes = [frame for which in range(4) for frame in shot(which, 40, size=size)]
    write_video(Path("data/3_x/film.ts"), scenes, fps=24, crf=10).with_suffix(".txt").write_text("a film")
    write_video(Path("data/3_x/film-2.mp4"), shot(1, 12, first=99))
    photo(Path("masks/film.png"), size)
    params = {"num_frames": 9, "resolution": 64, "validation": {"holdout": 3}}
    here = job_of(mask_path="masks", **params)
    archives = pack_dataset(here, here.datasets[0], Path("packed"))
    folders = {key: unpacked(str(path)) for key, path in archives.items()}
    there = job_of(dataset_path=folders["folder_path"], mask_path=folders["mask_path"], **params)

    def described(job):
        digests = fingerprint.file_digests(job.datasets)
        fields = ("name", "size", "original_frames", "start", "end", "caption", "repeats", "held_out")
        return [
            (*(getattr(item, name) for name in fields), stored_key(item, Wording("plain"), digests), bool(item.mask))
            for item in job.datasets[0].items
        ]

    assert len(described(here)) == 13
    assert described(there) == described(here)
    for original, packed in zip(here.datasets[0].items, there.datasets[0].items, strict=True):
        (bucket,) = here.datasets[0].buckets_of(original, here.model)
        frames = [np.float32(View(path=i.path, size=bucket, frames=i.frames).read()) for i in (original, packed)]
        assert np.abs(frames[0] - frames[1]).mean() < 4
        if original.video:
            assert len(video.probe_clip(packed.path, 10**6).times) == 9
    assert archives["folder_path"].stat().st_size < Path("data/3_x/film.ts").stat().st_size


def test_a_job_has_one_fingerprint_here_and_on_a_worker():
    film()
    here = job_of()
    there = job_of(dataset_path=unpacked(str(pack_dataset(here, here.datasets[0], Path("packed"))["folder_path"])))
    values = [
        fingerprint.of_data(j.process, j.datasets, fingerprint.file_digests(j.datasets), []) for j in (here, there)
    ]
    assert values[0] == values[1]


@pytest.mark.parametrize(("name", "frames", "trained"), [("a.gif", 9, 9), ("a.gif", 2, 1), ("a.mp4", 2, 1)])
def test_a_brief_clip_arrives_with_the_same_pixels(name, frames, trained):
    path = Path("data", name)
    if name == "a.mp4":
        write_video(path, shot(0, frames))
    else:
        path.parent.mkdir()
        first, *rest = map(Image.fromarray, shot(0, frames))
        first.save(path, save_all=True, append_images=rest, duration=60)
    here = job_of(dataset_path=str(path))
    there = job_of(dataset_path=unpacked(str(pack_dataset(here, here.datasets[0], Path("p"))["folder_path"])))

    pixels = [list(video.read_frames(item.path, item.frames)) for j in (here, there) for item in j.datasets[0].items]
    assert np.array_equal(*pixels)
    assert len(pixels[0]) == trained


def test_a_job_on_only_the_start_of_a_video_is_told_how_to_resume():
    film()

    def values(job):
        data = fingerprint.of_data(job.process, job.datasets, fingerprint.file_digests(job.datasets), [])
        return fingerprint.of_settings(job.model, job.process) | data

    started = values(job_of()) | {"pixels": fingerprint.digest([[[sha256(FILM), list(range(17)), [], None, 1]]])}
    started["captions"] = fingerprint.digest([[""]])
    with pytest.raises(JobError, match="cut_videos to false"):
        fingerprint.require_same(started, values(job_of()), "the store")
    assert values(job_of(dataset={"cut_videos": False})) == started


def test_the_untrained_end_of_a_short_clip_is_not_uploaded():
    write_video(FILM, shot(0, 33))
    here = job_of()
    (packed,) = items_of(dataset_path=unpacked(str(pack_dataset(here, here.datasets[0], Path("p"))["folder_path"])))
    assert len(video.probe_clip(packed.path, 10**6).times) <= 17 + 2  # a decoder reads two frames ahead
    assert list(video.read_frames(packed.path, packed.frames)) == list(video.read_frames(FILM, range(17)))


def test_upstream_gets_each_window_as_a_clip_in_a_dataset_of_its_length():
    film()
    job = job_of(dataset={"max_clips_per_video": 9})
    block = copy.deepcopy(job.block)
    export_datasets(job.datasets, block, Path("plain"))

    lengths = {
        entry["num_frames"]: [
            len(video.probe_clip(path, 10**6).times) for path in Path(entry["folder_path"]).glob("*4")
        ]
        for entry in block["datasets"]
    }
    assert lengths == {9: [9], 17: [17] * 3}
    assert "max_clips_per_video" not in block["datasets"][0]
