"""From files to batches: examples, the encoder cache and the order."""

import collections
import os
import shutil
import weakref

import pytest
import torch

from lorapod.core.errors import JobError
from lorapod_trainer.families import Family
from lorapod_trainer.model.load import load_transformers
from tests.support.media import clip, photo, photos


@pytest.fixture
def loaded(monkeypatch, own_encoder_cache):
    """Each component as it is loaded: its name, the earlier ones still in memory, and its number of calls."""
    history, load = [], Family.load

    def alive():
        return [entry["name"] for entry in history if entry["weight"]() is not None]

    def spy_on_transformers(*args):
        history.append({"name": "transformer", "beside": alive(), "weight": lambda: None})
        return load_transformers(*args)

    def spy(self, model_class, component, qtype=None):
        beside, model = alive(), load(self, model_class, component, qtype)
        history.append(
            {"name": component, "beside": beside, "weight": weakref.ref(next(model.parameters())), "calls": 0}
        )
        entry = history[-1]
        getattr(model, "encoder", model).register_forward_hook(lambda *_: entry.update(calls=entry["calls"] + 1))
        return model

    monkeypatch.setattr(Family, "load", spy)
    monkeypatch.setattr("lorapod_trainer.run.build.load_transformers", spy_on_transformers)
    return history


@pytest.mark.long_but("qwen_image")
@pytest.mark.parametrize("key", ["flux_dev", "wan21_1b", "qwen_image", "qwen_image_edit_2509"])
def test_the_encoders_are_gone_before_the_transformer_loads(load, loaded, key):
    load(key, sample_prompts=["a cat"])
    assert len(loaded) >= 3
    assert (loaded[-1]["name"], loaded[-1]["beside"]) == ("transformer", [])


def test_encoding_is_batched_and_done_once_for_the_same_content(load, loaded, tmp_path, monkeypatch):
    monkeypatch.setattr("lorapod_trainer.data.encode.UNBATCHED", ())  # as on a GPU
    load(dataset_path=str(photos(tmp_path / "a", count=4)))
    assert [(entry["name"], entry["calls"]) for entry in loaded[:3]] == [
        ("vae", 1),
        ("text_encoder", 1),
        ("text_encoder_2", 1),
    ]
    assert sorted(path.suffix for path in (tmp_path / "a").iterdir()) == [".png"] * 4 + [".txt"] * 4
    loaded.clear()
    load(dataset_path=str(shutil.copytree(tmp_path / "a", tmp_path / "b")))
    assert [entry["name"] for entry in loaded] == ["transformer"]


@pytest.mark.long
def test_the_cache_is_never_stale(load, tmp_path, own_encoder_cache):
    def encoded(key="qwen_image_edit_2509", **train):
        batch = load(key, dataset_path="after", control_path="before", train=train).batches.at(0)
        return batch.latents, batch.conditioning.text["sequence"].float()

    def same(first, second):
        return [torch.equal(a, b) for a, b in zip(first, second, strict=True)]

    target, control = photo(tmp_path / "after" / "a.png"), photo(tmp_path / "before" / "a.png")
    first = encoded()
    photo(control, which=1)
    assert same(first, second := encoded()) == [True, False]
    written = target.stat()
    os.utime(photo(target, which=2), ns=(written.st_atime_ns, written.st_mtime_ns))
    assert same(second, third := encoded()) == [False, True]
    assert same(third, encoded(dtype="bf16")) == [False, False]
    assert same(third, encoded("qwen_image_edit")) == [False, False]
    for entry in own_encoder_cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-5])
    assert same(third, encoded()) == [True, True]
    for entry in own_encoder_cache.iterdir():  # the right length, but the data never arrived
        entry.write_bytes(entry.read_bytes()[:-500] + bytes(500))
    assert same(third, encoded()) == [True, True]


def test_two_names_with_one_stem_have_their_own_entries(load, tmp_path):
    photo(tmp_path / "data" / "a.png", caption="both")
    photo(tmp_path / "data" / "a.bmp", which=1)
    batches = load(dataset_path="data").batches
    assert not torch.allclose(batches.at(0).latents, batches.at(1).latents, atol=0.01)


def test_every_picture_is_in_every_epoch_at_every_resolution(load, tmp_path):
    sizes = [(256, 256), (256, 256), (256, 256), (300, 150), (40, 500), (20, 20)]
    for n, size in enumerate(sizes):
        photo(tmp_path / "data" / f"{n}.png", size, which=n)
    batches = load(dataset_path="data", resolution=[64, 128], batch_size=2).batches
    epochs = [
        [batches.sampler.at(epoch * batches.sampler.per_epoch + n) for n in range(batches.sampler.per_epoch)]
        for epoch in (0, 1)
    ]
    for epoch in epochs:
        assert all(len(batch) == 2 and batch[0].target.size == batch[1].target.size for batch in epoch)
        seen = collections.Counter(stem for stem, _ in {(e.target.path.stem, e.target.size) for b in epoch for e in b})
        assert seen == {"0": 2, "1": 2, "2": 2, "3": 2, "4": 2, "5": 1}  # the smallest has one size for both
    assert epochs[0] != epochs[1]


def test_kohyas_folders_give_repeats(load, tmp_path):
    for name in ("10_1girl/a.png", "2024_trip/b.png", "01_first/c.png", "100_PANA/d.png"):
        photo(tmp_path / "data" / name)
    assert load(dataset_path="data", dataset={"num_repeats": 2}).batches.sampler.per_epoch == 2 * (10 + 1 + 1 + 1)


def test_repeats_and_flips_add_examples(load):
    assert load(dataset={"num_repeats": 3, "flip_x": True, "flip_y": True}).batches.sampler.per_epoch == 2 * 3 * 4


def test_caption_dropout_is_decided_for_each_use_and_leaves_the_trigger_word(load):
    batches = load("wan21_1b", trigger_word="ohwx", dataset={"caption_dropout_rate": 0.25}).batches
    rows = [int(batches.at(n).conditioning.text["sequence"][0].any(dim=1).sum()) for n in range(400)]
    assert rows.count(len("▁ohwx") + 1) == pytest.approx(100, abs=25)


def test_unload_text_encoder_without_caching_trains_the_trigger_word_alone(load):
    parts = load(trigger_word="ohwx", train={"unload_text_encoder": True, "cache_text_embeddings": False})
    assert [prompt.text for prompt in parts.batches.sampler.at(0)[0].prompts] == ["ohwx"]


def test_clips_and_stills_train_together(run, load, tmp_path):
    clip(photos(tmp_path / "data", count=1) / "clip.mp4", frames=30, fps=32)
    batches = load("wan21_1b", dataset_path="data", num_frames=9).batches
    assert {batches.at(n).latents.shape[2] for n in range(2)} == {1, 3}
    frames = max(batches.sampler.at(n)[0].target.frames for n in range(2))
    assert frames == tuple(range(0, 18, 2))
    assert run("wan21_1b", dataset_path="data", num_frames=9).finished


def test_a_truncated_picture_is_named_before_any_model_loads(load, loaded, tmp_path):
    path = photo(tmp_path / "data" / "cut.jpg", (256, 256))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(JobError, match=r"cut\.jpg cannot be decoded") as raised:
        load(dataset_path="data")
    assert (raised.value.code, [entry["name"] for entry in loaded]) == ("dataset", [])
