"""The settings page, in a browser and over plain HTTP."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

from lorapod.console import gpu_catalog
from lorapod.console.dataset import ConsoleDataset
from lorapod.console.home import set_up_home
from lorapod.models.choice import proposals
from lorapod.models.default_jobs import DEFAULT_JOBS
from tests.support import eventually
from tests.support.console import check_layout, choose_files
from tests.support.media import clip

LORA = safetensors.numpy.save({"x.lora_A.weight": np.ones((2, 2), np.float32)})


@pytest.fixture
def a_clip(tmp_path, monkeypatch):
    """Put a clip into the dataset. A test must name this before `url`."""
    monkeypatch.setenv("LORAPOD_HOME", str(tmp_path / "state"))
    with clip(Path("a.mp4")).open("rb") as file:
        ConsoleDataset(set_up_home()[0] / "console/dataset").add_files([("a.mp4", file)])


def choose(page, name, value):
    with page.expect_response("**/settings/fields"):
        page.locator(f'[name="{name}"][value="{value}"]').check()


def field(page, label):
    return page.get_by_label(label, exact=True)


def type_into(page, label, text):
    with page.expect_response("**/settings/fields"):
        field(page, label).fill(text)


@pytest.mark.parametrize(
    ("kind", "key"), [("image", "zimage_turbo"), ("video", "wan22_14b"), ("edit", "flux2_klein_4b")]
)
def test_all_of_a_kinds_models_are_offered_with_licence_and_price(tab, kind, key):
    update = tab.update("/settings/fields", kind=kind)

    assert update["values"]["model"] == key
    cards = update["fragments"]["models"].split("<label")[1:]
    assert "Recommended" in cards[0]
    assert "Commercial use is allowed." in cards[0]
    for card, model in zip(cards, proposals(kind), strict=True):
        assert all(text in card for text in (model.title, model.licence, f"${DEFAULT_JOBS[model.key, kind].usd:.2f}"))


def test_the_settings_link_to_both_of_krea_2s_gates(tab):
    about_model = tab.update("/settings/fields", model="krea2")["fragments"]["about-model"]
    assert all(f"https://huggingface.co/krea/Krea-2-{name}" in about_model for name in ("Raw", "Turbo"))


@pytest.mark.parametrize("fields", [{"kind": "music"}, {"model": "none"}, {"where": "moon"}])
def test_a_choice_that_does_not_exist_saves_nothing(tab, fields):
    tab.refusal("/settings/fields", steps="7777", **fields)
    assert "7777" not in tab.fragments("/settings/form")["settings"]


def test_a_request_can_be_copied_before_there_is_a_dataset_or_an_endpoint(tab):
    tab.update("/settings/fields", where="endpoint")
    assert "$ENDPOINT/run" in tab.fragments("/settings/request")["request"]


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("H1000", 'RunPod has no GPU called "H1000"'),
        ("H100, A1O0", 'RunPod has no GPU called "A1O0"'),
        ("A40 H100", 'RunPod has no GPU called "A40 H100"'),
        ("h100, 4090,", ""),
        ("Auto", ""),
    ],
)
def test_a_gpus_name_is_looked_up_in_runpods_catalogue(laptop, tab, typed, problem):
    def problem_with(text):
        return tab.update("/settings/fields", where="pod", pod=text)["problems"].get("pod", "")

    eventually(lambda: problem_with("none"))

    assert problem_with(typed).partition(".")[0] == problem


def test_any_gpus_name_passes_until_there_is_a_key(laptop, tab, monkeypatch):
    monkeypatch.setattr(gpu_catalog, "_REFRESH_SECONDS", 10**6)
    with monkeypatch.context() as without_key:
        without_key.delenv("RUNPOD_API_KEY")
        assert tab.update("/settings/fields", where="pod", pod="H1000")["problems"] == {}

    assert list(eventually(lambda: tab.update("/settings/fields", pod="H1001")["problems"])) == ["pod"]


def test_uploaded_loras_are_checked_and_a_pair_is_kept_together(tab):
    def upload(*files):
        return tab.post("/settings/lora", files=[("files", file) for file in files]).json()

    high, low = (("../a_high_noise.safetensors", LORA), ("a_low_noise.safetensors", LORA))
    assert upload(("a.safetensors", LORA[:-1]))["error"].startswith("a.safetensors is truncated")
    assert "starts from one file" in upload(high, low)["error"]
    tab.update("/settings/fields", kind="video")
    assert "Choose both files together" in upload(high)["error"]

    update = upload(high, low)

    assert update["problems"] == {}
    paths = [Path(line) for line in update["values"]["from_lora"].splitlines()]
    assert [(path.parts[-3], path.read_bytes()) for path in paths] == [("loras", LORA)] * 2


@pytest.mark.browser
def test_choices_survive_and_defaults_follow_the_model(a_clip, url, page):
    page.goto(f"{url}/settings")
    expect(field(page, "Steps")).to_be_visible()
    check_layout(page, "settings")
    page.get_by_text("More settings").click()
    frames = field(page, "Frames from each clip")

    choose(page, "kind", "video")
    expect(frames).to_have_attribute("placeholder", "33")
    expect(field(page, "Resolution")).to_have_attribute("placeholder", "632")
    choose(page, "model", "wan21_1b")
    frames.fill("49")
    field(page, "Resolution").fill("480")
    choose(page, "kind", "image")
    expect(frames).to_be_hidden()
    expect(field(page, "Resolution")).to_have_value("")
    page.get_by_text("more models").click()
    choose(page, "model", "flux_dev")
    choose(page, "kind", "video")

    expect(page.get_by_role("radio", name="Wan 2.1 1.3B")).to_be_checked()
    expect(frames).to_have_value("49")
    expect(field(page, "Resolution")).to_have_value("480")
    choose(page, "kind", "image")
    expect(page.locator('[value="flux_dev"]')).to_be_checked()
    expect(page.locator('[value="flux_dev"]')).to_be_visible()


@pytest.mark.browser
def test_a_bad_value_is_marked_as_it_is_typed_and_a_prompt_is_copied_whole(a_clip, url, page):
    page.goto(f"{url}/settings")
    page.get_by_text("More settings").click()
    steps = field(page, "Steps")
    steps.fill("1,")
    expect(steps).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#steps-problem")).to_contain_text('"Steps" must be a whole number')
    page.keyboard.type("000")
    expect(steps).to_have_attribute("aria-invalid", "false")
    expect(steps).to_have_value("1,000")

    field(page, "Preview prompts").fill("</textarea><b>a cat?style=oil")
    page.get_by_text("Copy as YAML or curl").click()
    expect(page.locator("#as-yaml")).to_contain_text("steps: 1000")
    for name in ("yaml", "curl"):
        expect(page.locator(f"#as-{name}")).to_contain_text("</textarea><b>a cat?style=oil")
    check_layout(page, "settings-copy")

    type_into(page, "Rank", "high")
    page.reload()
    expect(page.locator("#lora_rank-problem")).to_be_visible()
    expect(field(page, "Preview prompts")).to_have_value("</textarea><b>a cat?style=oil")
    check_layout(page, "settings-bad-value")


@pytest.mark.browser
def test_an_unknown_gpu_is_marked_as_it_is_typed(laptop, url, page):
    page.goto(f"{url}/settings")
    eventually(lambda: type_into(page, "GPU", "H1000") or page.locator("#pod-problem").inner_text())
    expect(page.locator("#pod-problem")).to_contain_text('RunPod has no GPU called "H1000"')
    check_layout(page, "settings-unknown-gpu")

    page.keyboard.press("Backspace")
    expect(field(page, "GPU")).to_have_attribute("aria-invalid", "false")


@pytest.mark.browser
def test_two_tabs_keep_their_own_settings_and_one_starts_from_a_lora(url, page):
    page.goto(f"{url}/settings")
    type_into(page, "Steps", "100")
    other = page.context.new_page()
    other.goto(f"{url}/settings?model=flux_dev&from_lora=me/cat/cat.safetensors")
    expect(field(other, "Steps")).to_have_value("100")
    field(other, "Steps").fill("200")
    other.get_by_role("button", name="Start from this LoRA").click()
    expect(field(other, "Start from a LoRA")).to_have_value("me/cat/cat.safetensors")
    expect(other.locator('[value="flux_dev"]')).to_be_checked()

    Path("dog.safetensors").write_bytes(LORA)
    with other.expect_response("**/settings/lora"):
        choose_files(other.get_by_label("Upload a LoRA"), "dog.safetensors")
    expect(field(other, "Start from a LoRA")).not_to_have_value("me/cat/cat.safetensors")
    assert Path(field(other, "Start from a LoRA").input_value()).read_bytes() == LORA

    page.reload()
    expect(field(page, "Steps")).to_have_value("100")
    expect(field(page, "Start from a LoRA")).to_have_value("")
    expect(field(other, "Steps")).to_have_value("200")
