"""The quick start and the guides: their own commands and requests, with small models behind the stand-in for RunPod."""

import json
import re
import shlex
import zipfile
from pathlib import Path

import pillow_heif
import pytest
import torch

from lorapod.config.presets import load_preset
from lorapod.models import MODELS
from tests.support import ROOT
from tests.support.cloud.stock import add_offline_stock_image
from tests.support.laptop import LORAPOD, steps_in
from tests.support.media import clip, photo
from tests.support.stock import load_pipeline
from tests.support.terminal import PseudoTerminal, cli_json, run_cli
from tests.support.weights import model_folder, tensor_file
from tests.trainer import test_captioner

smolvlm = test_captioner.smolvlm
SMALL = ["--steps", "2", "--resolution", "64", "--set", "config.sample.sample_steps=1"]
NO_ADAPTER = ["--set", 'config.model.assistant_lora_path=""']  # the stock one does not fit a tiny model


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def commands(name):
    return [shlex.split(line) for line in re.findall(r"^lorapod (.*)", page(name), re.MULTILINE)]


def phone_zip():
    pillow_heif.register_heif_opener()
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for path in (photo(Path("Me/IMG_1.HEIC"), (800, 600)), photo(Path("Me/IMG_2.JPG"), (600, 800), 1)):
            archive.write(path)
        archive.write(clip(Path("Me/IMG_1.MOV")))
        archive.writestr("Me/IMG_2.AAE", "<plist/>")
        archive.writestr("__MACOSX/Me/._IMG_2.JPG", "")


def clips():
    clip(Path("clips/a.mp4"), frames=66, fps=30, size=(128, 72)).with_suffix(".txt").write_text("a lamp turns")
    clip(Path("clips/b.mov"), frames=60, fps=24, size=(128, 72), grey=lambda index: 250 - index)


def pairs():
    for number, name in enumerate(("harbour", "kitchen")):
        photo(Path(f"pairs/before/{name}.jpg"), (96, 64), number)
        photo(Path(f"pairs/after/{name}.png"), (96, 64), number + 2, "sketch it" if number else None)


DATA = {"person": phone_zip, "motion": clips, "edit": pairs}


def set_up(guide):
    Path("examples").symlink_to(ROOT / "examples")
    DATA[guide]()


def test_every_example_has_a_guide_that_is_run():
    guides = {*DATA, "app"}  # tests/end_to_end/test_example_app.py runs the app.
    assert {path.stem for path in (ROOT / "examples").glob("*.*")} == guides
    assert {path.stem for path in (ROOT / "docs" / "guides").iterdir()} == guides


@pytest.mark.parametrize("guide", DATA)
def test_a_guides_data_is_read_with_no_call_for_captions(guide):
    set_up(guide)
    report = cli_json(*commands(f"guides/{guide}")[0])["dataset"]

    assert report["count"] == 2
    assert [each["file"] for each in report["skipped"]] == (["IMG_1.MOV"] if guide == "person" else [])
    assert not any("with no caption" in warning for warning in report["warnings"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("guide", "key"), [("person", "zimage_turbo"), ("motion", "wan22_14b"), ("edit", "flux2_klein_4b")]
)
def test_a_guide_leads_to_a_lora_that_the_stock_pipeline_loads(guide, key, laptop, tiny, request):
    set_up(guide)
    laptop.cloud.image_env = {"LORAPOD_PARAM_MODEL_PATH": str(tiny(key)), "FOREIGN_FOLDER": str(laptop.folder)}
    if guide == "person":
        laptop.cloud.image_env["LORAPOD_CAPTION_MODEL"] = str(request.getfixturevalue("smolvlm"))
    _, *others, train, generate = commands(f"guides/{guide}")
    for words in others:
        assert "calculated, not measured" in run_cli(*words).stdout

    done = laptop.run(*train, *SMALL, *NO_ADAPTER, typed="y\n")

    assert "with no caption" not in done.stderr
    result = json.loads(Path("output", guide, "result.json").read_text())
    assert (result["model"], result["finished"], result["dataset"]["count"]) == (key, True, 2)
    assert {sample["step"] for sample in result["samples"]} == {0, 2}
    assert all(Path(path).exists() for path in re.findall(r"`(output/.*?)`", page(f"guides/{guide}")))
    pipeline = load_pipeline(tiny(key))
    assert f"import {type(pipeline).__name__}\n" in page(f"guides/{guide}")
    for line in re.findall(r"^pipe\.load_lora_weights.*", page(f"guides/{guide}"), re.MULTILINE):
        exec(line, {"pipe": pipeline})
    for transformer in (part for name, part in pipeline.components.items() if part and name.startswith("transformer")):
        assert any(torch.any(each) for name, each in transformer.named_parameters() if "lora_B" in name)

    photo(Path("new.jpg"))
    laptop.run(*generate, "--width", "64", "--height", "64", "--steps", "2", typed="y\n")
    (folder,) = Path("output").glob(f"{guide}-generate-*")
    assert {path.suffix for path in folder.iterdir()} == {".mp4" if guide == "motion" else ".png", ".jpg", ".json"}


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["hf"], indirect=True)
def test_the_quick_starts_commands_lead_to_a_lora(laptop, monkeypatch):
    add_offline_stock_image(laptop.cloud, monkeypatch)
    weights = str(model_folder(laptop.cloud.folder / "zimage", "zimage_turbo"))
    laptop.cloud.image_env |= {"LORAPOD_PARAM_MODEL_PATH": weights, "LORAPOD_ALLOWED_ROOTS": weights}
    adapter_repo, _, adapter_file = load_preset(MODELS["zimage_turbo"])["model"]["assistant_lora_path"].rpartition("/")
    tensor_file(laptop.store.hub.repo(adapter_repo) / adapter_file)
    monkeypatch.delenv("LORAPOD_STORE")
    init, train, *checks = commands("quick-start")

    laptop.run(*init)  # With no terminal, it takes the keys from the environment.
    for name in ("RUNPOD_API_KEY", "HF_TOKEN"):
        monkeypatch.delenv(name)
    for words in checks:
        laptop.run(*words)
    terminal = PseudoTerminal(columns=200)
    terminal.start([LORAPOD, *train, "--steps", "4"])
    terminal.wait_for("Rent a pod?")
    terminal.type("1\n")
    assert terminal.wait_for_exit() == 0, terminal.text

    (folder,) = Path("output").iterdir()
    shown = re.findall(r"`(output/.*?)`", page("quick-start"))
    lora, report = (path.replace("photos-3fa9c1", folder.name) for path in shown)
    assert (steps_in(lora), Path(report).is_file()) == (4, True)
    assert not laptop.cloud.pods_left


def test_the_readme_starts_with_the_quick_starts_commands():
    first_block = (ROOT / "README.md").read_text(encoding="utf-8").split("```")[1]
    _, *others = (shlex.split(line, comments=True) for line in first_block.splitlines()[1:])
    assert [words[1:] for words in others] == commands("quick-start")[:2]


def test_the_quick_starts_cost_is_what_plan_prints():
    (plan,) = (words for words in commands("quick-start") if words[0] == "plan")
    (quote,) = re.findall(r"^Quote .*", page("quick-start"), re.MULTILINE)
    assert quote in run_cli(*plan).stdout
