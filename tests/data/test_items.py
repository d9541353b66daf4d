from pathlib import Path

from lorapod.config.request import Params
from lorapod.data.items import dump_items, load_items
from lorapod.models import MODELS
from tests.support.intake import error_of, inspect, prepared
from tests.support.media import clip, photo


def test_the_trainer_gets_the_very_items_that_were_checked():
    for folder in ("data", "before", "masks"):
        photo(Path(folder, "2_x/a.png"), caption="é" if folder == "data" else None)
    clip(Path("clips/caf\udce9.mp4"))
    for key, params in {
        "qwen_image_edit": {"dataset_path": "data", "control_path": "before", "mask_path": "masks"},
        "wan21_1b": {"dataset_path": "clips", "num_frames": 5},
    }.items():
        (dataset,) = prepared(MODELS[key], Params(**params, sample_prompts=[])).datasets
        assert load_items(dump_items(dataset.items)) == dataset.items


def test_names_and_captions_that_are_not_valid_unicode():
    for name in ("data/caf\udce9.png", "before/caf\udce9.png", "data/a.png"):
        photo(Path(name))
    Path("data/metadata.jsonl").write_text('{"file": "a.png", "text": "cut \\ud83d"}')
    items = inspect(dataset_path="data")["dataset"]["items"]
    assert [(item["file"], item["caption"]) for item in items] == [("a.png", "cut ?"), ("caf?.png", "")]
    assert "name is not valid UTF-8" in error_of("qwen_image_edit", dataset_path="data", control_path="before")


def test_a_path_that_is_too_long_does_not_exist():
    assert "does not exist" in error_of(dataset_path="x" * 5000)
