import pytest

from lorapod.data.scan import dataset_report, scan_datasets
from lorapod.errors import JobError
from lorapod.jobfile.text import parse_process
from lorapod.models import MODELS
from tests.support.media import clip, photo


def scan(key="wan21_1b", **dataset):
    process = parse_process({"model": {"name_or_path": "m"}, "datasets": [{"folder_path": "data", **dataset}]})
    return scan_datasets(MODELS[key], process)[0]


def test_what_is_found_and_what_is_reported(tmp_path):
    data = tmp_path / "data"
    photo(data / "a.b.JPG", caption=" first\r\nsecond ")
    photo(data / "deep" / "b.webp", (128, 64), caption=" ")
    photo(data / "c.png").with_suffix(".txt").write_text("café", encoding="utf-16")
    for hidden in (".d.png", ".git/e.png", "_controls/f.png", "g.bmp"):
        photo(data / hidden)
    (data / "deep" / "loop").symlink_to(data)
    found = scan(default_caption="default")
    assert {item.path.name: item.caption for item in found.items} == {
        "a.b.JPG": "first\nsecond",
        "c.png": "café",
        "b.webp": "default",
    }
    report = dataset_report(MODELS["wan21_1b"], [found])
    assert (report["count"], [entry["file"] for entry in report["skipped"]], len(report["warnings"])) == (
        3,
        ["g.bmp"],
        1,
    )
    assert [(b["width"], b["height"], b["count"]) for b in report["buckets"]] == [(64, 64, 2), (128, 64, 1)]


def test_every_problem_is_named_in_one_message(tmp_path):
    data = tmp_path / "data"
    photo(data / "latin.png").with_suffix(".txt").write_bytes(b"caf\xe9")
    (data / "empty.jpg").touch()
    (data / "text.mp4").write_text("not a clip")
    clip(data / "short.mp4", frames=14, fps=32)
    with pytest.raises(JobError) as raised:
        scan(num_frames=9, shrink_video_to_frames=False, fps=16)
    for problem in (
        "empty.jpg cannot be read",
        "save latin.txt as UTF-8",
        "text.mp4 cannot be read",
        "lower num_frames to 5",
    ):
        assert problem in str(raised.value)


def test_an_earlier_jobs_previews_are_not_trained_on(tmp_path):
    for name in ("a.png", "out/job/samples/1700000000000__000000250_0.jpg", "samples/b.png"):
        photo(tmp_path / "data" / name)
    assert [item.path.name for item in scan().items] == ["a.png", "b.png"]


def test_clips_beyond_wans_own_size_warn(tmp_path):
    clip(tmp_path / "data" / "a.mp4", frames=41, size=(1280, 720))
    assert scan(num_frames=41, resolution=632).warnings == []
    assert "39,600 tokens" in scan(num_frames=41, resolution=1024).warnings[0]


def test_clips_with_one_frame_name_the_setting(tmp_path):
    clip(tmp_path / "data" / "a.mp4")
    with pytest.raises(JobError, match="set num_frames"):
        scan()


def test_controls_match_by_whole_stem_in_folder_order(tmp_path):
    for name in (
        "data/1.png",
        "data/10.png",
        "data/x/1.png",
        "data/b/1.jpg",
        "data/b/10.png",
        "a/1.webp",
        "data/b/x/1.png",
    ):
        photo(tmp_path / name)
    found = scan("qwen_image_edit_2509", control_path=["data/b", "a"])
    assert [[str(path.relative_to(tmp_path)) for path in item.controls] for item in found.items] == [
        ["data/b/1.jpg", "a/1.webp"],
        ["data/b/10.png"],
        ["data/b/x/1.png", "a/1.webp"],
    ]
    with pytest.raises(JobError, match=r"10\.png has no control picture"):
        scan("qwen_image_edit", control_path_1="a")
