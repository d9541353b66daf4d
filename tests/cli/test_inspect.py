"""What `lorapod inspect` prints and saves."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from lorapod.config.request import Params
from lorapod.data.views import View
from lorapod.models import MODELS
from tests.support.intake import inspect, prepared
from tests.support.media import clip, photo, photos
from tests.support.terminal import run_cli

FLUX = ("--model", "flux_dev", "--resolution", "64")


def saved_files():
    return sorted(path.relative_to("seen").as_posix() for path in Path("seen").rglob("*.*"))


def test_saved_items_have_the_trained_pixels_and_the_final_caption():
    photo(Path("photos/a.jpg"), (300, 200), caption="a [trigger] cat")
    photo(Path("photos/a.png"), (90, 200), 1)
    photo(Path("photos/trip/b.png"), (64, 64), 2, "a cup")
    photo(Path("masks/b.png"), (64, 64))

    run_cli("inspect", "photos", *FLUX, "--trigger-word", "ohwx", "--mask", "masks", "--save", "seen")

    assert saved_files() == ["a (2).png", "a (2).txt", "a.png", "a.txt", "trip/b.mask.png", "trip/b.png", "trip/b.txt"]
    assert (Path("seen/a.txt").read_text(), Path("seen/trip/b.txt").read_text()) == ("a ohwx cat", "ohwx a cup")
    (dataset,) = prepared(MODELS["flux_dev"], Params(dataset_path="photos", resolution=64)).datasets
    (size,) = dataset.buckets_of(dataset.items[0], MODELS["flux_dev"])
    (trained,) = View(path=Path("photos/a.jpg"), size=size).read()
    assert np.array_equal(Image.open("seen/a.png"), trained)


def test_a_pair_is_printed_and_saved_with_its_control_at_each_resolution():
    photo(Path("pairs/after/a.png"), (128, 128), caption="add a hat")
    photo(Path("pairs/before/a.jpg"), (128, 128), 1)

    output = run_cli("inspect", "pairs", "--model", "qwen_image_edit", "--resolution", "64,128", "--save", "seen")

    heading, row = output.stdout.splitlines()[:2]
    assert row[heading.index("Before") :].split()[0] == "before/a.jpg"
    sizes = [Image.open(f"seen/{side}/after/a.control1.png").size for side in (64, 128)]
    assert sizes == [(64, 64), (128, 128)]


def test_a_saved_clip_has_the_trained_frames():
    Path("clips").mkdir()
    clip(Path("clips/a.mp4"), frames=9, grey=lambda index: index * 20)

    run_cli("inspect", "clips", "--model", "wan21_1b", "--num-frames", "5", "--resolution", "64", "--save", "seen")

    greys = [frame.convert("L").getpixel((9, 9)) for frame in ImageSequence.Iterator(Image.open("seen/a.png"))]
    assert greys == pytest.approx([0, 20, 40, 60, 80], abs=3)


@pytest.mark.parametrize(("folder", "cause"), [("old", "not an empty folder"), ("photos/seen", "inside the dataset")])
def test_saving_never_replaces_files_or_adds_to_the_dataset(folder, cause):
    photos(Path("photos"))
    photos(Path("old"), first=2)
    before = {path: path.read_bytes() for path in Path().glob("*/**/*.png")}

    assert cause in run_cli("inspect", "photos", *FLUX, "--save", folder, code=2).stderr
    assert {path: path.read_bytes() for path in Path().glob("*/**/*.png")} == before


def test_the_good_files_are_shown_beside_the_error_for_the_bad_ones():
    photos(Path("photos"))
    Path("photos/broken.jpg").write_text("not a picture")

    output = run_cli("inspect", "photos", *FLUX, code=2)
    as_json = json.loads(run_cli("inspect", "photos", *FLUX, "--json", code=2).stdout)

    assert "picture number 0" in output.stdout
    assert (output.stdout + output.stderr).count("broken.jpg") == 1
    for failure in (as_json, inspect(dataset_path="photos")):
        assert (failure["code"], failure["dataset"]["count"]) == ("dataset", 2)
        assert [entry["file"] for entry in failure["files"]] == ["broken.jpg"]


def test_each_concept_gets_rows_in_the_table():
    photos(Path("cats"), count=51, size=(32, 32))
    photos(Path("others"), count=1)
    datasets = [{"folder_path": "cats", "trigger_word": "ohwx"}, {"folder_path": "others", "is_reg": True}]

    rows = run_cli("inspect", *FLUX, "--set", f"config.datasets={json.dumps(datasets)}").stdout.splitlines()

    assert sum("ohwx" in row for row in rows) == 25
    assert sum("(regularisation)" in row for row in rows) == 1
