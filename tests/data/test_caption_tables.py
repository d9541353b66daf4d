"""Captions as other trainers write them, and the files that only look like them."""

import json
from pathlib import Path

import pytest
from PIL import Image

from tests.support.intake import error_of, inspect, write_folder

CAT = "a cat, asleep"
DOG = "a dog on a café's step"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(files, pictures=("a.png", "b.png")):
    for number, name in enumerate(pictures):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (90 * number, 0, 0)).save(Path("data", name))
    texts = {name: content if isinstance(content, str) else json.dumps(content) for name, content in files.items()}
    return write_folder("data", {name: text.encode() for name, text in texts.items()})


def read(files, pictures=("a.png", "b.png"), **params):
    """Return the captions, and the reason for each file that is left out."""
    result = inspect(dataset_path=write(files, pictures), **params)
    assert result["status"] == "success", result
    report = result["dataset"]
    return [item["caption"] for item in report["items"]], {each["file"]: each["reason"] for each in report["skipped"]}


FORMATS = {
    "ai-toolkit": {"a.json": {"caption": CAT, "caption_short": "a cat"}, "b.png.json": {"Caption": DOG}},
    "img2dataset": {
        "a.json": {"url": "https://example.com/a", "caption": CAT, "status": "success"},
        "a.txt": CAT,
        "b.json": {"key": "b", "caption": DOG, "error_message": None},
    },
    "diffusion-pipe": {"captions.json": {"a.png": [CAT], "b.png": [DOG]}},
    "a map of stems": {"mine.json": {"a": CAT, "b": DOG}},
    "a list": {"metadata.json": [{"file_name": "a.png", "text": CAT}, {"file_name": "b.png", "text": DOG}]},
    "a wrapped list": {"set.json": {"v": 1, "data": [{"img": "a.png", "text": CAT}, {"img": "b.png", "text": DOG}]}},
    "lines named .json": {"metadata.json": lines({"file": "a.png", "text": CAT}, {"file": "b.png", "text": DOG})},
    "kohya": {"meta_cap.json": {"C:\\set\\a": {"caption": "a cat", "tags": "asleep"}, "/set/b.png": {"caption": DOG}}},
    "kohya's tags": {"meta_lat.json": {"a": {"tags": CAT, "train_resolution": [64, 64]}, "b": {"tags": DOG}}},
    "musubi": {
        "train.jsonl": lines({"image_path": "/x/a.png", "caption": CAT}, {"video_path": "/x/b.png", "caption": DOG})
    },
    "imagefolder": {
        "metadata.jsonl": lines(
            {"file_name": "a.png", "additional_feature": CAT, "n": 1}, {"file_name": "b.png", "additional_feature": DOG}
        )
    },
    "one line with another key": {"metadata.jsonl": lines({"file": "a.png", "text": CAT}, {"file": "b", "txt": DOG})},
    "DiffSynth": {"metadata.csv": f'video,prompt\na.png,"{CAT}"\nb.png,{DOG}\n'},
    "SimpleTuner": {"photos.jsonl": lines({"id": "a", "caption": CAT, "width": 32}, {"id": "b", "caption": DOG})},
    "finetrainers": {"prompts.txt": f"{CAT}\n{DOG}\n\n", "videos.txt": "videos/a.png\nvideos/b.png"},
    "captions.csv": {"captions.csv": f"image,caption\na.png,{CAT}\nb.png,{DOG}\n"},
    "German columns": {"Mappe1.csv": f"Nr;Bild;Inhalt\n1;a.png;{CAT}\n2;b.png;{DOG}\n"},
    "beside a link": {"metadata.tsv": f"file\tpage\twords\na.png\thttp://x.org/a\t{CAT}\nb.png\t\t{DOG}\n"},
    "beside notes": {"set.csv": f"file;tags;Notes\na.png;{CAT};check this\nb.png;\x1b[32m{DOG}\x1b[0m;"},
    "kohya's mixed": {"meta.json": {"a": {"caption": None, "tags": CAT}, "b": {"caption": DOG}}},
    "two tables": {"cats.csv": f"file;text\na.png;{CAT}", "dogs.json": {"b.png": DOG}},
}


@pytest.mark.parametrize("files", FORMATS.values(), ids=FORMATS)
def test_another_trainers_captions_are_read(files):
    assert read(files) == ([CAT, DOG], {})


def test_caption_ext_json_takes_the_caption_or_else_the_whole_text():
    files = {"a.json": {"caption": CAT}, "b.json": '{"scene": "a dog"}'}
    assert read(files, config={"datasets": [{"caption_ext": "json"}]}) == ([CAT, '{"scene": "a dog"}'], {})


UNREAD = {
    **dict.fromkeys(("a.tags", "a.cap", "a.md", "a.yaml", "a.en.srt", "a.png.xmp", "captions.yaml"), "a cat"),
    "captions.txt": "a.png: a cat\nb.png: a dog",
    "a.json": {"scene": {"subject": "a cat"}},
    "b.json": "{broken",
    "a.png.json": {"title": "a.png", "description": "Mum's 60th birthday", "photoTakenTime": {"timestamp": "1"}},
    "b.png.supplemental-metadata.json": {"title": "b.png", "description": "At the lake", "url": "https://example.com"},
    "metadata.json": {"title": "Holiday", "description": "Two weeks in Spain", "date": {"timestamp": "1"}},
    "checksums.json": {"a.png": "9fe0ab", "b.png": "ffab12"},
    "exif.json": [{"SourceFile": "a.png", "Lens": "Canon EF 50", "Flash": "Did not fire"}],
    "settings.json": {"name": "a", "prompt": "a castle", "steps": 20},
    "credits.csv": "file,author\na.png,Jo Smith",
    "log.csv": "step,note\n1,loss went up",
    "metadata.jsonl": lines({"file_name": "a.png", "label": 1}),
    "workflow.json": "[[1, 2]]",
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_file_that_is_not_read_is_listed_and_does_not_stop_the_job(name):
    captions, skipped = read({name: UNREAD[name], "README.md": "# Cats", "job.yaml": "steps: 1"})
    assert (captions, list(skipped)) == (["", ""], [name])


UNCLEAR = {
    "metadata.jsonl": (lines({"file_name": "a.png", "short": "a cat", "Long": CAT}), r"text (short, Long)"),
    "sheet.csv": ("file,blip_caption,llava_caption\na.png,a cat,a pet", "(blip_caption, llava_caption)"),
    "captions.json": ('{"a.png": "a cat"\n"b.png": "a dog"}', "is not valid JSON: fix line 2"),
    "captions.csv": ("a.png,a cat\nb.png,a dog", "needs a header row"),
    "prompts.txt": ("a cat", "has 1 caption for 2 files"),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_table_is_refused_unless_every_picture_has_its_own_caption(name):
    text, problem = UNCLEAR[name]
    files = {name: text} | ({"images.txt": "a.png\nb.png"} if name == "prompts.txt" else {})
    error = error_of(dataset_path=write(files), default_caption="a photo")
    assert name in error
    assert problem in error
    captions, skipped = read({"a.txt": CAT, "b.txt": DOG})
    assert (captions, list(skipped)) == ([CAT, DOG], [name])


def test_tables_that_disagree_are_refused_but_kohyas_last_one_wins():
    files = {"meta_cap.json": {"a": {"caption": "a cat"}}, "old.csv": "file,text\na.png,a lion"}
    assert "meta_cap.json and old.csv give a.png different captions" in error_of(dataset_path=write(files))
    captions, skipped = read({"meta_lat.json": {"a": {"caption": "a cat", "tags": "asleep"}}})
    assert (captions, list(skipped)) == ([CAT, ""], ["meta_cap.json", "old.csv"])


def test_a_caption_that_loses_to_another_is_listed():
    files = {"a.txt": CAT, "a.caption": "a lion", "metadata.csv": f"file,text\nb.png,{DOG}", "b.json": {"text": "x"}}
    captions, skipped = read(files)
    assert (captions, list(skipped)) == ([CAT, DOG], ["a.caption", "b.json"])


def test_a_row_without_a_file_name_is_listed():
    captions, skipped = read({"metadata.csv": f"file;text\na.png;{CAT}\n;{DOG}"})
    assert (captions, list(skipped)) == ([CAT, ""], ["metadata.csv, line 3 (no file name)"])


def test_a_tables_control_images_are_not_trained_as_photos():
    row = {"image_path": "/x/new/a.png", "control_path": "/x/old/a.png", "caption": "make it red"}
    dataset = write({"train.jsonl": lines(row)}, ("new/a.png", "old/a.png"))
    assert "train.jsonl names old/a.png as a control image" in error_of(dataset_path=dataset)
