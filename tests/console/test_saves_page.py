"""Comparing a job's saves, publishing one, and two jobs side by side."""

import dataclasses
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lorapod.client import JobError
from lorapod.client.job_store import JobStore
from lorapod.client.save_overview import SaveOverview
from lorapod.console.pages.saves import _grid_values
from lorapod.console.render import html
from lorapod.console.setting_differences import differences
from lorapod.formats.records import Save, SavedLora
from lorapod.run_state.fingerprint import DEFAULT_SEED
from tests.support.console import check_layout, download, press
from tests.support.hub import READ_TOKEN
from tests.support.laptop import steps_in
from tests.support.scores import PEAK_AT_2, RISING, score_in_quick_trainer

pytestmark = pytest.mark.parametrize("laptop", ["folder"], indirect=True)


def train(laptop, **params):
    job = laptop.submit("local", **params)
    assert job.wait(300).state == "finished", job.status.detail
    return job


@pytest.mark.browser
def test_a_save_is_chosen_downloaded_and_published(laptop, url, page, monkeypatch, make_store):
    score_in_quick_trainer(monkeypatch, PEAK_AT_2)
    laptop.hold_at(5)
    job = laptop.submit("local", sample_every=2, sample_prompts=["a cat", "<b>a dog</b>"], trigger_word="ohwx")
    page.goto(f"{url}/jobs/{job.id}/saves")
    expect(page.locator("#step-4 img")).to_have_count(2)
    expect(page.get_by_text("still running")).to_be_visible()
    laptop.let_go()

    expect(page.locator("article h2")).to_have_text(["Base model", "Step 2", "Step 4", "Step 6"])
    expect(page.get_by_text("still running")).to_be_hidden()
    expect(page.locator(".recommended")).to_contain_text("Step 2")
    expect(page.locator(".recommended dd").first).to_have_text("0.80")
    check_layout(page, "saves")
    page.get_by_alt_text("Step 2: <b>a dog</b>").click()
    press(page, "Next")
    expect(page.locator("#viewer p")).to_have_text("Step 4: <b>a dog</b>")
    check_layout(page, "saves-large")
    press(page, "Close")
    assert steps_in(download(page, "Download")) == 2

    page.locator("#step-4").get_by_role("link", name="Publish").click()
    expect(page.get_by_text("needs a Hugging Face token with write access")).to_contain_text("Keys")
    hub = make_store("hf").hub
    page.reload()
    page.get_by_label("Repository").fill("me/cat")
    expect(page.get_by_text("Non-Commercial License")).to_be_visible()
    check_layout(page, "publish")
    press(page, "Publish")
    expect(page.get_by_text("published in the private repository me/cat")).to_be_visible()
    assert "me/cat" in hub.private
    assert steps_in(hub.repo("me/cat") / "n_000000004.safetensors") == 4

    press(page, "Compare saves")
    page.locator("#step-4").get_by_role("button", name="Start a new job from it").click()
    expect(page.get_by_label("Trigger word").first).to_have_value("ohwx")
    assert steps_in(page.locator("[name=from_lora]").input_value()) == 4


@pytest.mark.browser
def test_two_jobs_are_shown_side_by_side(laptop, url, page, monkeypatch):
    score_in_quick_trainer(monkeypatch, RISING)
    first = train(laptop, name="first", sample_every=2, sample_prompts=["a cat", "a dog"])
    train(laptop, name="second", sample_every=2, sample_prompts=["a dog"], learning_rate=0.003)
    page.goto(f"{url}/jobs/{first.id}/saves")
    press(page, "Compare with another job")
    check_layout(page, "compare-picker")
    page.get_by_role("button", name="Compare").click()

    expect(page.locator("#differences dt")).to_have_text(["Learning rate", "Preview prompts"])
    expect(page.locator("#differences")).to_contain_text("0.003")
    expect(page.locator("#outcome")).to_contain_text("0.80")
    expect(page.locator("section", has=page.get_by_role("heading", name="a dog")).locator("img")).to_have_count(2)
    expect(page.get_by_text("second has no preview of this prompt")).to_be_visible()
    check_layout(page, "compare")


def test_saves_without_previews_download_while_the_store_is_down(laptop, tab, monkeypatch):
    job = train(laptop, sample_prompts=[])
    address = f"/jobs/{job.id}/files/n_000000002.safetensors"
    content = tab.get(address).content

    def fail(*_, **__):
        raise JobError("store", "The store does not answer.")

    for method in ("keys", "read", "get"):
        monkeypatch.setattr(JobStore, method, fail)

    assert address in tab.get(f"/jobs/{job.id}/saves").text
    fragments = tab.fragments(f"/jobs/{job.id}/saves/grid")
    assert "The store does not answer." in fragments["saves-note"]
    assert fragments["saves"].count("This save has no preview") == 3
    Path("save").write_bytes(tab.get(address).content)
    assert (Path("save").read_bytes(), steps_in("save")) == (content, 2)

    experts = [SavedLora(file=f"n_{name}.safetensors", expert=name, step=2) for name in ("high_noise", "low_noise")]
    grid = html("saves/grid", **_grid_values(job, SaveOverview([Save(step=2, loras=experts)])))
    assert "Download high noise" in grid
    assert "Download low noise" in grid


def test_publishing_is_refused_in_the_words_of_the_form(laptop, tab, make_store, monkeypatch):
    job = train(laptop)
    hub = make_store("hf").hub
    hub.repo("me/cat").mkdir(parents=True)
    (hub.repo("me/cat") / "n.safetensors").write_text("another LoRA")
    address = f"/jobs/{job.id}/saves/6/publish"

    assert "Repository must have the form" in tab.refusal(address, repo="cat")
    assert 'tick "Make it public"' in tab.refusal(address, repo="me/cat")
    assert 'tick "Replace a LoRA' in tab.refusal(address, repo="me/cat", public="on")
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert "may not create repositories" in tab.fragments(f"{address}/form")["publish"]
    assert hub.commits == {}


def test_only_real_differences_are_listed(laptop, tab):
    job = train(laptop)
    status = job.status

    def compare(first, second, other_status=status):
        jobs = [(laptop.request(**first), status), (laptop.request(**second), other_status)]
        return {row.label: row.texts for row in differences(jobs)}

    typed_defaults = {
        "batch_size": "1",
        "learning_rate": "1e-4",
        "network_type": "lora",
        "validation": False,
        "seed": DEFAULT_SEED,
    }
    assert compare({}, typed_defaults | {"resolution": [64], "name": "other", "dataset_path": "other"}) == {}
    assert compare({"learning_rate": 0.002}, {"config": {"device": "cpu", "train": {"lr": 0.002}}}) == {}
    assert compare({}, {"config": {"device": "cpu", "train": {"dtype": "fp32"}}}) == {"train.dtype": ("bf16", "fp32")}
    assert list(compare({}, {"lora_rank": 4, "network_type": "lokr"})) == ["Train a LoKr", "Rank"]
    prompts = compare({}, {"sample_prompts": ["a cat from https://example.test/a?style=oil"]})
    assert prompts == {"Preview prompts": ("a cat", "a cat from https://example.test/a?style=oil")}
    linked = compare({}, {"from_lora": "https://example.test/secret/a.safetensors?key=secret"})
    assert linked == {"Start from a LoRA": ("Not set", "the link to example.test")}
    other = dataclasses.replace(status, model="zimage", result={"dataset": {"count": 40}})
    assert {"Model", "Pictures or clips in the dataset"} <= compare({}, {}, other).keys()

    assert "needs two jobs" in tab.get("/compare").text
    assert "may have been deleted" in tab.get(f"/compare?job={job.id}&job=9-gone").text
    assert "two different jobs" in tab.get(f"/compare?job={job.id}&job={job.id}").text
