"""The dataset .toml of kohya's trainer and of musubi-tuner."""

import json
import shutil
from pathlib import Path

import pytest

from lorapod.formats.records import OWNER_FILE
from tests.support.intake import error_of, unpacked
from tests.support.layouts import assert_packs_to_the_same_job, fingerprint_of, items_of, report, scanned, write
from tests.support.media import clip

EDIT = "qwen_image_edit_2509"
KOHYA = r"""
[general]
shuffle_caption = true
caption_extension = ".tags"
keep_tokens = 1
enable_bucket = true
color_aug = false

[[datasets]]
resolution = [256, 64]
batch_size = 1
keep_tokens = 2
  [[datasets.subsets]]
  image_dir = 'C:\Users\Ann\lora\img\10_unused'
  class_tokens = "ohwx woman"
  caption_prefix = "photo,"
  num_repeats = 4
  flip_aug = true
  keep_tokens = 3
  [[datasets.subsets]]
  image_dir = "./people"
  class_tokens = "woman"
  is_reg = true
"""


def one_subset(keys="", folder="img"):
    return f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{folder}'\n{keys}"


@pytest.fixture
def kohya():
    pictures = ("img/10_unused/a.png", "img/10_unused/b.png", "img/10_unused/old/c.png", "people/d.png")
    write(*pictures, texts={"set.toml": KOHYA, "img/10_unused/b.tags": "red, hat", "train.toml": "network_dim = 4"})


@pytest.mark.usefixtures("kohya")
@pytest.mark.parametrize("source", ["data", "data/set.toml", "zip"])
def test_kohyas_keys_are_honoured_and_inherited(source):
    if source == "zip":
        source = unpacked(shutil.make_archive("all", "zip", ".", "data"))
    job = scanned(dataset_path=source)
    assert items_of(job) == [
        ("img/10_unused/a.png", "photo, ohwx woman", 4, False),
        ("img/10_unused/b.png", "photo, red, hat", 4, False),
        ("people/d.png", "woman", 1, True),
    ]
    keys = [(each.resolution, each.keep_tokens, each.shuffle_tokens, each.flip_x) for each in job.process.datasets]
    assert keys == [([128], 3, True, True), ([128], 2, True, False)]
    skipped = [entry["file"] for entry in job.report["skipped"]]
    assert skipped == ([] if source.endswith(".toml") else ["img/10_unused/old/c.png", "train.toml"])
    assert_packs_to_the_same_job(job)


@pytest.mark.usefixtures("kohya")
def test_the_request_wins_and_says_so():
    job = scanned(resolution=64, default_caption="mine", batch_size=2, config={"datasets": [{"num_repeats": 7}]})
    assert [item[1:3] for item in items_of(job)] == [("mine", 7), ("photo, red, hat", 7), ("woman", 7)]
    assert [dataset.resolution for dataset in job.process.datasets] == [[64], [64]]
    assert "win over its batch_size, class_tokens, num_repeats, resolution." in " ".join(job.warnings)
    assert_packs_to_the_same_job(job)


@pytest.mark.usefixtures("kohya")
def test_a_changed_key_makes_another_job():
    before = fingerprint_of(scanned())
    write(texts={"set.toml": KOHYA.replace("num_repeats = 4", "num_repeats = 5")})
    assert fingerprint_of(scanned())["subsets"] != before["subsets"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (one_subset("color_aug = true"), "color_aug = true is not supported"),
        (one_subset("enable_wildcard = true"), "enable_wildcard"),
        (one_subset("validation_split = 0.1"), "set the job's validation"),
        (one_subset("control_resolution = [512, 512]"), "control_resolution"),
        (one_subset("num_repeat = 2"), "Did you mean num_repeats?"),
        (one_subset("batch_size = 4"), "batch_size = 4 differs from the job's 1"),
        (one_subset("caption_tag_dropout_rate = 2"), "caption_tag_dropout_rate must be less than or equal to 1"),
        (one_subset("class_tokens = 1979-05-27"), "must be text"),
        (one_subset("resolution = 1979-05-27"), "resolution must be"),
        (one_subset("control_directory = 'img'"), "takes no control images"),
        (one_subset("is_reg = true"), "only regularisation images"),
        (one_subset(folder="gone"), 'image_dir "gone" is not in the dataset'),
        (one_subset(folder="C:/cats/img") + one_subset(folder="C:/dogs/img"), "both lead to img"),
        ("learning_rate = 1\n" + one_subset(), "is outside [general]"),
        ('[[datasets]]\nimage_directory = "C:\\Users\\a"', "Windows path needs single quotes"),
        ("[[datasets]]\nresolution = 512", "names no files"),
        ("[[datasets]]\n[datasets.subsets]\nimage_dir = 'img'", "Write [[datasets.subsets]]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(text, problem):
    write("img/a.png", texts={"set.toml": text})
    assert problem in error_of(dataset_path="data", skip_bad_files=True)


def test_other_toml_files():
    write("a.png", texts={"pyproject.toml": "[project]", "broken.toml": "= ["})
    found = report()
    assert (found["count"], [entry["file"] for entry in found["skipped"]]) == (1, ["broken.toml", "pyproject.toml"])
    assert "has no [[datasets]]" in error_of(dataset_path="data/pyproject.toml")
    write(texts={"one.toml": "\ufeff" + one_subset("num_repeats = 3", r"D:\renamed")})
    assert items_of(scanned()) == [("a.png", "", 3, False)]
    write(texts={"two.toml": one_subset()})
    assert "several .toml files" in error_of(dataset_path="data")


@pytest.mark.parametrize("spelling", ["../outside", "absolute", "link"])
def test_only_a_toml_that_is_the_dataset_names_folders_outside_and_only_allowed_ones(monkeypatch, spelling):
    write("a.png", root="outside")
    write(texts={"set.toml": one_subset(folder=Path("outside").absolute() if spelling == "absolute" else spelling)})
    if spelling == "link":
        Path("data/link").symlink_to(Path("outside").absolute())
    assert "is not in the dataset" in error_of(dataset_path="data")
    assert report(dataset_path="data/set.toml")["count"] == 1
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", str(Path("data").absolute()))
    assert "LORAPOD_ALLOWED_ROOTS" in error_of(dataset_path="data/set.toml", output_path="data/out")


def test_a_toml_cannot_reach_another_jobs_files_on_an_endpoint(monkeypatch):
    write("a.png", texts={OWNER_FILE: "{}"}, root="workspace/output/theirs")
    write(texts={"set.toml": one_subset(folder="../workspace/output/theirs")})
    assert report(dataset_path="data/set.toml")["count"] == 1
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "set")
    assert "image_dir" in error_of(dataset_path="data/set.toml")


def test_kohyas_metadata_file_decides_the_files_and_its_conditioning_images_are_masks():
    rows = {"a": {"caption": "a cat", "tags": "grey, sitting"}, "D:\\x\\img\\b.png": {"tags": "dog"}, "gone": {}}
    toml = one_subset("metadata_file = 'meta.json'\nconditioning_data_dir = 'masks'")
    write("img/a.jpg", "img/b.png", "img/c.png", "masks/a.png", texts={"set.toml": toml, "meta.json": json.dumps(rows)})
    found = report()
    items = [(item["file"], item["caption"], item["mask"]) for item in found["items"]]
    assert items == [("img/a.jpg", "a cat, grey, sitting", "a.png"), ("img/b.png", "dog", None)]
    assert [entry["file"] for entry in found["skipped"]] == ["gone", "img/c.png"]
    assert_packs_to_the_same_job(scanned())


def test_musubi_tuners_pairs_in_folders_and_in_a_table():
    row = {"image_path": "/w/t/r.png", "control_path_1": "/w/t/p.png", "control_path_0": "t/q.png", "caption": "mix"}
    toml = (
        "[general]\nresolution = [64, 64]\n[[datasets]]\nimage_directory = '/w/new'\ncontrol_directory = '/w/old'\n"
        "cache_directory = '/w/cache'\ncontrol_resolution = [1024, 1024]\n[[datasets]]\nimage_jsonl_file = 'p.jsonl'"
    )
    pictures = ("new/a.png", "new/b.png", "old/a_0.png", "old/a_1.png", "old/b.jpg", "t/p.png", "t/q.png", "t/r.png")
    write(*pictures, texts={"set.toml": toml, "p.jsonl": json.dumps(row), "new/a.txt": "join"})
    job = scanned(EDIT)
    pairs = [
        (item.name, item.caption, [control.name for control in item.controls])
        for dataset in job.datasets
        for item in dataset.items
    ]
    assert pairs == [
        ("new/a.png", "join", ["old/a_0.png", "old/a_1.png"]),
        ("new/b.png", "", ["old/b.jpg"]),
        ("t/r.png", "mix", ["t/q.png", "t/p.png"]),
    ]
    assert job.report["skipped"] == []
    assert_packs_to_the_same_job(job)


def test_musubi_tuners_clips_train_from_their_start_at_each_length():
    clip(Path("data/clips/a.mp4"), frames=20)
    toml = "[[datasets]]\nvideo_directory = 'clips'\ntarget_frames = [5, 9]\nframe_extraction = 'head'"
    write(texts={"set.toml": toml})
    job = scanned("wan21_1b")
    assert [[item.frames for item in each.items] for each in job.datasets] == [[tuple(range(5))], [tuple(range(9))]]
    assert_packs_to_the_same_job(job)
    assert [item["frames"] for item in report("wan21_1b", num_frames=13)["items"]] == [13]
    write(texts={"set.toml": toml.replace("5,", "1,").replace("head", "slide")})
    error = error_of("wan21_1b", dataset_path="data")
    assert ("target_frames has 1" in error, 'frame_extraction = "slide"' in error) == (True, True)


def test_subsets_share_the_requests_masks_and_controls():
    write(
        "a/1.png", "a/2.png", "b/1.png", "b/3.png", texts={"set.toml": one_subset(folder="a") + one_subset(folder="b")}
    )
    write("a/1.png", "b/1.png", "2.png", "3.png", "gone.png", root="masks")
    write("a/1.png", "b/1.png", "2.png", "3_before.png", texts={"2.txt": "make it red"}, root="controls")
    job = scanned(EDIT, mask_path="masks", control_path="controls")
    items = [item for dataset in job.datasets for item in dataset.items]
    assert [item.mask.relative_to(Path("masks").absolute()).as_posix() for item in items] == [
        "a/1.png",
        "2.png",
        "b/1.png",
        "3.png",
    ]
    assert [item.controls[0].name.removeprefix("controls/") for item in items] == [
        "a/1.png",
        "2.png",
        "b/1.png",
        "3_before.png",
    ]
    assert [entry["file"] for entry in job.report["skipped"]] == ["masks/gone.png"]
    assert_packs_to_the_same_job(job)


def test_a_subset_of_an_edit_model_may_have_its_pairs_by_name():
    write("img/a_before.png", "img/a_after.png", texts={"set.toml": one_subset(), "img/a.txt": "make it red"})
    job = scanned(EDIT)
    assert items_of(job) == [("img/a_after.png", "make it red", 1, False)]
    assert_packs_to_the_same_job(job)


def test_a_jsonl_file_has_its_captions_under_any_usual_key_and_others_are_listed():
    texts = {"set.toml": "[[datasets]]\nimage_jsonl_file = 'rows.jsonl'", "a.txt": "an older one"}
    write("a.png", texts=texts | {"rows.jsonl": '{"image_path": "a.png", "text": "a cat"}'})
    job = scanned()
    assert items_of(job) == [("a.png", "a cat", 1, False)]
    assert [entry["file"] for entry in job.report["skipped"]] == ["a.txt"]


def test_a_no_break_space_is_a_space_and_a_number_may_have_quotes():
    write("img/a.png", texts={"set.toml": one_subset("class_tokens = 'ohwx\xa0woman'\nbatch_size = '1'")})
    assert items_of(scanned()) == [("img/a.png", "ohwx woman", 1, False)]
