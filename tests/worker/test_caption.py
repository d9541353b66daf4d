"""The `caption` action. A stand-in takes the place of the caption model's process."""

import asyncio
import base64
from pathlib import Path

import pytest

from lorapod.core.cancellation import StoppedError
from lorapod.core.files import atomic_write
from lorapod.data.captions.auto_captions import picture_to_caption
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.items import Item
from lorapod.worker import captioner
from lorapod.worker.train.captions import find_stored, stored_key
from tests.support.handler import send
from tests.support.marks import files_under
from tests.support.media import clip, photo
from tests.support.tiny import build_captioner

ANSWERS = {
    "The subject can be seen": "a dog sitting on a bench {}.",
    "The scene shows": "a sketch of a dog {}.",
    "": "A dog {}.",
}


@pytest.fixture(scope="session")
def caption_model_folder(tmp_path_factory):
    return build_captioner(tmp_path_factory.mktemp("caption-model"))


@pytest.fixture
def caption_model(caption_model_folder, monkeypatch):
    """Each answer ends in its picture's width. The fixture lists the pictures that the model has seen."""
    seen = []

    async def answer(function, task, **options):
        for picture in task.pictures:
            width = picture_to_caption(picture.path, picture.frame).width
            if width == 99:  # the worker is told to stop
                options["stop"].set()
                raise StoppedError
            seen.append(picture)
            atomic_write(picture.caption_file, ANSWERS[picture.opening].format(width).encode())

    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", str(caption_model_folder))
    monkeypatch.setattr(captioner, "run_task", answer)
    return seen


def caption(model="flux_dev", **params):
    return send({"action": "caption", "model": model, "params": params})


def test_only_missing_captions_are_written_unless_all_are_asked_for(caption_model):
    photo(Path("data/a.png"), (64, 48))
    photo(Path("data/b.png"), (80, 48), caption="mine")
    params = {"dataset_path": "data", "trigger_word": "ohwx", "model_path": "/no/such/weights"}

    result = caption(**params)
    assert (result["captions"], result["finished"]) == ({"a.png": "ohwx sitting on a bench 64."}, True)
    assert caption(**params | {"caption": "all", "trigger_word": "sks"})["captions"] == {
        "a.png": "sks sitting on a bench 64.",
        "b.png": "sks sitting on a bench 80.",
    }
    assert len(caption_model) == 2  # a.png's answer was cached
    assert caption(**params, caption_for="style")["captions"] == {"a.png": "ohwx, a dog 64."}
    assert sorted(path.name for path in Path("data").iterdir()) == ["a.png", "b.png", "b.txt"]


def test_a_deployed_worker_keeps_neither_the_pictures_nor_their_captions(caption_model, monkeypatch):
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "http://127.0.0.1/unused")
    monkeypatch.setenv("LORAPOD_STANDBY", "0")
    monkeypatch.setenv("LORAPOD_WORKSPACE", str(Path("worker").absolute()))
    photo(Path("a.png"), (64, 48))

    assert caption(dataset_files={"a.png": base64.b64encode(Path("a.png").read_bytes()).decode()})["captions"]
    assert [name for name in files_under(Path("worker")) if not name.endswith("lock")] == []


def test_each_dataset_has_its_own_trigger_word_and_regularisation_has_none(caption_model):
    for name in ("one", "two", "class"):
        photo(Path(name, "a.png"), (64, 48))
    datasets = [{"folder_path": "one"}, {"folder_path": "two", "trigger_word": "sks"}]
    config = {"datasets": [*datasets, {"folder_path": "class", "is_reg": True}]}
    assert caption(trigger_word="ohwx", config=config)["captions"] == {
        "1/a.png": "ohwx sitting on a bench 64.",
        "2/a.png": "sks sitting on a bench 64.",
        "3/a.png": "A dog 64.",
    }


def test_a_clip_is_captioned_from_its_middle_frame(caption_model):
    Path("data").mkdir()
    clip(Path("data/a.mp4"))
    assert caption("wan21_1b", dataset_path="data", num_frames=5)["finished"]
    assert caption_model[0].frame > 0


def test_a_stop_returns_the_captions_that_are_done(caption_model):
    photo(Path("data/a.png"), (64, 48))
    photo(Path("data/b.png"), (99, 48))
    result = caption(dataset_path="data")
    assert (result["captions"], result["finished"]) == ({"a.png": "A dog 64."}, False)


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_seconds": 1}, "deadline"), ({"max_cost_usd": 0.001, "usd_per_hour": 4}, "cost_cap")]
)
def test_a_limit_ends_a_model_that_hangs(caption_model, monkeypatch, limit, reason):
    monkeypatch.setattr(captioner, "run_task", lambda *_, **__: asyncio.Event().wait())
    result = caption(dataset_path=str(photo(Path("data/a.png")).parent), **limit)
    assert (result["captions"], result["stop_reason"]) == ({}, reason)


def test_a_token_that_the_model_reads_off_a_picture_is_masked(caption_model, monkeypatch):
    monkeypatch.setitem(ANSWERS, "", "A screen with hf_" + "t0ken" * 7)
    result = caption(dataset_path=str(photo(Path("data/a.png")).parent))
    assert result["captions"] == {"a.png": "A screen with [redacted]"}


def test_a_stored_caption_is_used_for_its_own_wording_and_a_released_jobs_for_any():
    item = Item(name="a.png", path=Path("a.png"), size=(64, 48))
    digests = {item.path: "ab12"}
    wordings = {item: Wording("subject", "ohwx")}
    assert find_stored({"ab12:0": "A dog."}, wordings, digests) == {item: "A dog."}
    assert find_stored({stored_key(item, Wording("subject", "sks"), digests): "sks"}, wordings, digests) == {}


def test_pairs_and_a_missing_gpu_are_refused():
    photo(Path("data/before/a.png"))
    photo(Path("data/after/a.png"), which=1)
    assert "must write yourself" in caption("flux2_klein_4b", dataset_path="data")["error"]
    assert caption(dataset_path="data/after")["code"] == "gpu"


def test_kohyas_folder_names_and_class_tokens_stand_for_the_subject(caption_model):
    for name in ("img/10_ohwx woman", "img/5_sks dog", "reg/1_woman"):
        photo(Path("data", name, "a.png"), (64, 48))
    assert caption(dataset_path="data")["captions"] == {
        "img/10_ohwx woman/a.png": "ohwx woman sitting on a bench 64.",
        "img/5_sks dog/a.png": "sks dog sitting on a bench 64.",
        "reg/1_woman/a.png": "A dog 64.",
    }
    Path("data/set.toml").write_text(
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir='img/5_sks dog'\nclass_tokens='zwx'"
    )
    assert caption(dataset_path="data")["captions"] == {"img/5_sks dog/a.png": "zwx sitting on a bench 64."}
