"""A real vision-language model on real photos."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lorapod.core.settings import Settings
from lorapod.formats.caption_task import CaptionTask, PictureToCaption
from lorapod.formats.diffusers_folder import is_whole
from lorapod_trainer.captioner import whole_sentences, write_captions
from tests.support import OWN_ENVIRONMENT
from tests.support.handler import send, train, use_upstream
from tests.support.intake import inspect
from tests.support.media import clip, photo
from tests.support.tiny import build_captioner
from tests.support.weights import component, model_folder, snapshot

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def smolvlm():
    """Downloaded once, into the user's own Hub cache."""
    code = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], ignore_patterns=['onnx/*']))"
    return Path(
        subprocess.check_output([sys.executable, "-c", code, MODEL], env=OWN_ENVIRONMENT, text=True).split()[-1]
    )


@pytest.mark.long
def test_captions_are_written_cached_trained_on_and_can_be_sent_back(smolvlm, tiny, monkeypatch, caplog):
    cached = snapshot(Settings.from_env().volume_cache, MODEL)
    cached.rmdir()
    cached.symlink_to(smolvlm)
    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", MODEL)
    photo(Path("data/pets/first.jpg"), (448, 300), which=1)
    photo(Path("data/second.png"), (448, 300), which=2, caption="my own words").with_suffix(".txt").rename(
        "data/second.png.txt"
    )
    small = {
        "steps": 1,
        "resolution": 64,
        "model_path": str(tiny("flux_dev")),
        "config": {"sample": {"sample_steps": 1}},
    }

    caplog.set_level("INFO", "lorapod")
    result = train(dataset_path="data", caption="missing", trigger_word="ohwx", **small)
    saved = Path(result["captions_path"])
    assert list(saved.rglob("*.txt")) == [saved / "pets" / "first.txt"]
    cat = (saved / "pets" / "first.txt").read_text()
    assert cat.startswith("ohwx")
    assert not cat.startswith("ohwx a ")
    assert [sample["prompt"] for sample in result["samples"][:2]] == [cat, "ohwx my own words"]
    assert not any("with no caption" in warning for warning in result["warnings"])
    assert caplog.text.index("Captioned 1 of 1") < caplog.text.index("Encoding 2 pictures")

    use_upstream(monkeypatch, Path("checkout").absolute())  # from here on, training does not matter
    small["model_path"] = str(model_folder(Path("model"), "flux_dev"))
    Path("data/pets/first.jpg").rename("data/pets/renamed.jpg")
    for name, written in (("new", ["Captioned 1 of 1"]), ("again", [])):
        caplog.clear()
        saved = Path(
            train(dataset_path="data", caption="all", name=name, trigger_word="ohwx", **small)["captions_path"]
        )
        assert [line for line in caplog.messages if line.startswith("Captioned")] == written
    assert (saved / "pets" / "renamed.txt").read_text() == cat
    coffee = (saved / "second.png.txt").read_text()
    assert coffee.startswith("ohwx")
    assert coffee != cat

    shutil.copytree(saved, "data", dirs_exist_ok=True)
    assert [item["caption"] for item in inspect(dataset_path="data")["dataset"]["items"]] == [cat, coffee]


@pytest.mark.long
def test_the_caption_model_is_downloaded_like_other_weights_and_a_wrong_one_is_named(hub, tiny, monkeypatch):
    repo = component(component(hub.repo("me/vlm"), "text_encoder"), "processor")
    (repo / "model.onnx").touch()
    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", "me/vlm")
    params = {
        "dataset_path": str(photo(Path("data/a.png")).parent),
        "model_path": str(tiny("flux_dev")),
        "caption": "all",
    }
    result = send({"model": "flux_dev", "params": params})
    assert result["code"] == "weights"
    assert "Set LORAPOD_CAPTION_MODEL" in result["error"]
    assert {Path(name).suffix for name in hub.downloads} == {".json", ".safetensors"}


def test_the_default_models_architecture_captions_a_padded_batch_as_it_does_each_picture():
    model = build_captioner(Path("qwen3-vl"))
    assert is_whole("captioner", model)

    def captions(*sources):
        pictures = [
            PictureToCaption(
                path=path, frame=frame, instruction="Describe it.", opening="It", caption_file=path.with_suffix(".txt")
            )
            for path, frame in sources
        ]
        write_captions(CaptionTask(model=model, device="cpu", pictures=pictures))
        return [picture.caption_file.read_text() for picture in pictures]

    still, film = (photo(Path("a.png"), (256, 128)), None), (clip(Path("b.mp4")), 4)
    together = captions(still, film)
    assert captions((photo(Path("sliver.png"), (700, 2)), None))[0]
    assert together == captions(still) + captions(film)
    assert all(together)


def test_a_sentence_that_was_cut_off_is_left_out():
    assert whole_sentences(" A cat.\nIt sleeps. The light is") == "A cat. It sleeps."
    assert whole_sentences("a cat") == "a cat"
