"""The `inspect` action on folders."""

import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

from lorapod.config.request import Params
from lorapod.config.samples import previews_of
from lorapod.data.pairs import Partners
from lorapod.models import MODELS
from tests.support.intake import error_of, inspect, prepared, trained, unpacked, write_file, write_folder, zipped
from tests.support.media import clip, photo, photos

DATA = Path("data")
EDIT = "qwen_image_edit_2509"
BOTH = "flux2_klein_4b"  # it generates and edits


def report(key="flux_dev", **params):
    return inspect(key, **{"dataset_path": "data", "resolution": 64} | params)["dataset"]


def test_the_report():
    photo(DATA / "a.jpg", (256, 64), caption=" [trigger] first\r\nsecond ")
    photo(DATA / "5_cat" / "b.webp", which=1, caption=" ")
    (DATA / "5_cat" / "loop").symlink_to(DATA.absolute())
    common = {"kind": "image", "height": 64, "frames": 1, "controls": [], "mask": None}
    common |= {"seconds": None, "control_files": [], "dataset": 0, "trigger_word": "ohwx", "is_reg": False, "notes": []}
    assert report(default_caption="default", trigger_word="ohwx") == {
        "count": 2,
        "held_out": [],
        "items": [
            {"file": "5_cat/b.webp", "width": 64, "caption": "default", "repeats": 5, **common},
            {"file": "a.jpg", "width": 256, "caption": "[trigger] first\nsecond", "repeats": 1, **common},
        ],
        "skipped": [],
        "buckets": [
            {"width": 64, "height": 64, "frames": 1, "count": 1},
            {"width": 128, "height": 32, "frames": 1, "count": 1},
        ],
        "warnings": ["These folders are repeated because their names start with a number: 5_cat (5 times)."],
    }
    assert list(Path("workspace/.lorapod/scratch/jobs").iterdir()) == []


def test_advice():
    photos(DATA, count=3, size=(600, 600))
    photo(DATA / "again.jpg", (520, 520), which=1, caption="resized, and saved again")
    photo(DATA / "small.png", which=3)
    photo(DATA / "out" / "samples" / "1700000000000__000000250_0.jpg")
    write_folder(
        DATA, {"lost.txt": b"x", "raw.DNG": b"II*\0", "0.txt": b"\xc9mile", "metadata.csv": b"file,text\ngone.png,x"}
    )
    found = report(resolution=[512, 1024], caption="missing")
    assert [entry["file"][:9] for entry in found["skipped"]] == ["gone.png", "lost.txt", "out/sampl", "raw.DNG"]
    for advice in (
        "count more than once: 1.png and again.jpg.",
        "smaller than resolution 512 are not enlarged: small.png.",
        "Left out lost.txt: this caption matches no image",
        "0.txt (as cp1252)",
        "The job will generate 1 caption with",
    ):
        assert sum(advice in warning for warning in found["warnings"]) == 1, advice
    assert not any("no caption" in warning for warning in found["warnings"])


def test_the_warning_about_missing_captions_names_the_trigger_word_only_if_there_is_one():
    photo(DATA / "a.png")
    (with_trigger,) = report(trigger_word="ohwx")["warnings"]
    (without_trigger,) = report()["warnings"]
    assert with_trigger.startswith("Items with no caption are trained on the trigger word alone: a.png.")
    assert without_trigger.startswith("Items with no caption are trained on an empty prompt: a.png.")
    assert "trigger" not in without_trigger


def test_more_advice():
    for name in ("cat/1.png", "dog/1.png", "masks/2.png"):
        photo(DATA / name)
    Image.new("L", (64, 64)).save(DATA / "moving.gif", save_all=True, append_images=[Image.new("L", (64, 64), 9)])
    write_folder(DATA, {"metadata.csv": b"file,text\nimages/cat/1.png,a cat", ".IMG.HEIC.icloud": b"bplist"})
    found = report()
    assert [item["caption"] for item in found["items"][:2]] == ["a cat", ""]
    for advice in ("their names: masks/.", "animated image is trained: moving.gif.", "iCloud has not downloaded"):
        assert any(advice in warning for warning in found["warnings"]), advice
    write_folder(DATA, {"no-suffix": (DATA / "cat" / "1.png").read_bytes()[:500]})
    error = error_of(dataset_path="data", mask_path=write_file(b"PK\x03\x04"))
    assert ("no-suffix cannot be decoded" in error, "damaged or incomplete archive" in error) == (True, True)
    assert "mask_path is the dataset itself" in error_of(dataset_path="data", mask_path="data")


def test_items_are_capped_but_counted():
    photo(DATA / "0.png", (32, 32))
    for n in range(1, 1005):
        shutil.copy(DATA / "0.png", DATA / f"{n}.png")
    found = report()
    assert (found["count"], len(found["items"])) == (1005, 1000)


def test_every_problem_is_named_in_one_message_and_bad_files_can_be_skipped():
    photo(DATA / "good.png")
    for name in ("binary", "long", "rich"):
        photo(DATA / f"{name}.png")
    cut, film = photo(DATA / "cut.jpg", (256, 256)), clip(DATA / "cut.mp4", frames=40)
    files = {
        "cut.jpg": cut.read_bytes()[:2000],
        "cut.mp4": film.read_bytes()[:-300],
        "empty.jpg": b"",
        "text.mp4": b"no",
    }
    write_folder(DATA, files | {"binary.txt": b"\1\2\3", "long.txt": b"x" * 65537, "rich.txt": b"{\\rtf1 a}"})
    (DATA / "broken.png").symlink_to("nowhere")
    error = error_of("wan21_1b", dataset_path="data", num_frames=9, mask_path="no-masks")
    for problem in (
        "8 files cannot be trained. Fix such files, or set skip_bad_files",
        "no-masks does not exist",
        "binary.txt, that is not text",
        "long.txt, that is over the limit of 64 KB",
        "Make Plain Text",
        "cut.jpg cannot be decoded",
        "cut.mp4",
        "empty.jpg is empty",
        "text.mp4",
        "broken.png is a broken link",
    ):
        assert problem in error
    found = report("wan21_1b", num_frames=9, skip_bad_files=True)
    assert ([item["file"] for item in found["items"]], len(found["skipped"])) == (["good.png"], 8)


def test_clips():
    clip(DATA / "a.mp4", frames=10, size=(96, 64)).rename(DATA / "a.jpg")
    assert "set num_frames" in error_of("wan21_1b", dataset_path="data")
    photo(DATA / "b.png")
    assert "set num_frames" in report("wan21_1b")["skipped"][0]["reason"]
    found = report("wan21_1b", num_frames=8, default_caption="x")
    assert [(item["kind"], item["frames"], item["width"]) for item in found["items"]] == [
        ("video", 9, 96),
        ("image", 1, 64),
    ]
    assert [warning[:22] for warning in found["warnings"]] == ["num_frames 8 became 9,"]


def test_a_clip_trains_as_its_twin_at_the_models_rate():
    clip(Path("clean/a.mp4"), frames=9, grey=lambda index: 24 * index)
    clip(Path("fast/a.mkv"), frames=30, fps=48, grey=lambda index: 8 * index % 256)
    assert trained("wan21_1b", dataset_path="fast", num_frames=9) == trained(
        "wan21_1b", dataset_path="clean", num_frames=9
    )


def test_clips_beyond_wans_own_size_warn():
    clip(DATA / "a.mp4", frames=41, size=(1280, 720))
    assert report("wan21_1b", num_frames=41, resolution=632, default_caption="x")["warnings"] == []
    assert "39,600 tokens" in report("wan21_1b", num_frames=41, resolution=1024)["warnings"][1]


def test_pairs_in_one_archive_train_as_separate_folders_do():
    photos(Path("target"), count=3)
    photos(Path("control"), count=3, size=(80, 48), first=1, captions=False)
    photo(Path("control_2/1.JPG"), (40, 90))
    photo(Path("control/orphan.png"))
    files = {f"pairs/{path.as_posix()}": path.read_bytes() for path in Path().glob("[ct]*/*")}
    archive = write_file(zipped(files | {"pairs/cover.png": files["pairs/target/0.png"]}))
    assert trained(EDIT, dataset_path=archive) == trained(
        EDIT, dataset_path="target", control_path=["control", "control_2"]
    )
    folder = unpacked(archive)
    found = report(EDIT, dataset_path=folder)
    assert [item["controls"] for item in found["items"]] == [["0.png"], ["1.png", "1.JPG"], ["2.png"]]
    assert [entry["file"] for entry in found["skipped"]] == ["control/orphan.png", "cover.png"]
    assert "takes at most 1" in error_of("qwen_image_edit", dataset_path=folder)
    assert "Choose an edit model" in error_of(dataset_path=folder)
    assert "control_path is missing" in error_of(EDIT, dataset_path="target")


@pytest.mark.parametrize("key", [EDIT, BOTH])
def test_a_picture_with_no_control_or_with_two_is_never_dropped_in_silence(key):
    for name in ("data/1.png", "data/10.png", "data/2.png", "before/10.png", "before/2.png", "before/2.jpg"):
        photo(Path(name))
    error = error_of(key, dataset_path="data", control_path="before")
    assert "1.png has no control image" in error
    assert "2.png has two control images" in error
    found = report(key, control_path="before", skip_bad_files=True)
    assert [entry["file"] for entry in found["skipped"]] == ["1.png", "2.png"]


@pytest.mark.parametrize(("folders", "twin"), [(["data"], "qwen_image"), (["data/after", "data/before"], EDIT)])
def test_a_model_that_generates_and_edits_reads_a_dataset_as_a_model_of_its_kind_does(folders, twin):
    for number, folder in enumerate(folders):
        photos(Path(folder), count=3, size=(96, 48), first=number, captions=False)
    assert report(BOTH) == report(twin)

    def previews(key):
        job = prepared(MODELS[key], Params(dataset_path="data", default_caption="one for all", resolution=512))
        return [(each.prompt, each.width, each.height, each.controls) for each in previews_of(job.model, job.process)]

    assert previews(BOTH) == previews(twin)


def test_captions_are_generated_for_photos_but_not_for_pairs():
    photos(DATA / "after", captions=False)
    photos(DATA / "before", first=2, captions=False)
    photos(Path("plain"), captions=False)
    (warning,) = report(BOTH, dataset_path="plain", caption="missing")["warnings"]
    assert "will generate 2 captions" in warning
    for sources in ({"dataset_path": "data"}, {"dataset_path": "plain", "control_path": "data/before"}):
        assert 'caption must be "files"' in error_of(BOTH, "invalid_request", caption="missing", **sources)


def test_forgotten_pairs_are_not_trained_as_plain_photos():
    photos(DATA / "after")
    photos(DATA / "before", first=2, captions=False)
    assert "control_path is missing" in error_of(BOTH, dataset_path="data/after")
    assert report(dataset_path="data/after")["count"] == 2

    (DATA / "after").rename(DATA / "results")
    assert "has before/, but no after/" in error_of(BOTH, dataset_path="data")
    assert report(BOTH, dataset_path="data/results")["count"] == 2


def test_photos_and_pairs_train_together_as_two_datasets():
    photos(DATA / "after")
    photos(DATA / "before", first=2, captions=False)
    photos(Path("plain"), count=1)
    found = report(BOTH, config={"datasets": [{}, {"folder_path": "plain"}]})
    assert [item["controls"] for item in found["items"]] == [["0.png"], ["1.png"], []]


@pytest.mark.parametrize("seed", range(50))
def test_partners_are_matched_by_whole_stem_and_every_other_is_an_orphan(seed):
    rng = random.Random(seed)
    stems = list(
        {rng.choice(["", "x/", "y/"]) + "".join(rng.choices("1a._", k=rng.randint(0, 3))) + "1" for _ in range(30)}
    )
    targets, controls = rng.sample(stems, len(stems) * 2 // 3), rng.sample(stems, len(stems) * 2 // 3)
    names = {stem: rng.choice([stem, stem.upper()]) + rng.choice([".png", ".JPG"]) for stem in controls}
    partners, used = Partners(names.values(), [f"{stem}.jpg" for stem in targets]), set()
    for stem in targets:
        found = partners.of(f"{stem}.jpg")
        used |= set(found)
        assert found == [names[stem]] if stem in names else all(Path(n).stem.lower() == Path(stem).name for n in found)
        assert stem in names or not found or sum(Path(other).name == Path(stem).name for other in targets) == 1
    assert sorted([*used, *partners.orphans]) == sorted(names.values())


def test_masks():
    photos(DATA, count=3)
    Image.new("RGBA", (64, 64), (9, 9, 9, 128)).save(DATA / "2.png")
    (DATA / "masks").mkdir()
    for name in ("0.png", "spare.png"):
        Image.new("L", (32, 32), 255).save(DATA / "masks" / name)
    found = report(mask_path="data/masks", alpha_mask=True)
    assert [item["mask"] for item in found["items"]] == ["0.png", None, "alpha"]
    assert [entry["file"] for entry in found["skipped"]] == ["masks/spare.png"]
    assert "Images without a mask are learned in full: 1.png." in found["warnings"]
    Image.new("L", (64, 64)).save(DATA / "masks" / "0.png")
    Image.new("L", (64, 32), 255).save(DATA / "masks" / "1.png")
    error = error_of(dataset_path="data", mask_path="data/masks")
    assert "0.png is completely masked out" in error
    assert "1.png has a mask, 1.png, of another shape" in error


@pytest.mark.parametrize(
    ("setting", "value"),
    [("MAX_FILES", "3"), ("MAX_DATASET_GB", "1e-6"), ("MAX_MEGAPIXELS", "0.004"), ("MAX_FILES", "many")],
)
def test_limits_are_settings(monkeypatch, setting, value):
    photos(DATA)
    monkeypatch.setenv(f"LORAPOD_{setting}", value)
    assert f"LORAPOD_{setting}" in inspect(dataset_path="data")["error"]
