"""Whole visits to the real console, in Chromium, with the real trainer."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from lorapod.client import Client
from tests.support import eventually
from tests.support.cloud import KEY
from tests.support.console import caption_field, check_layout, choose_files, download, open_data, press, tile
from tests.support.hub import WRITE_TOKEN
from tests.support.media import photo
from tests.support.pages import MARKUP
from tests.support.stock import load_pipeline

pytestmark = pytest.mark.browser
TRICKY_CAPTION = f"{MARKUP} </textarea> ${{7 * 7}} `"


def fill_settings(page, model_path, run_on, more="", **values):
    """Go on to Settings, and choose a tiny FLUX.1. Each keyword is a label, with underscores for its spaces."""
    press(page, "Next: settings")
    page.locator("#models summary").click()
    page.get_by_role("radio", name=re.compile(r"^FLUX\.1 \[dev]")).check()
    page.get_by_role("radio", name=run_on).check()
    page.get_by_text("More settings").click()
    for label, value in (values | {"Resolution": "64", "Other_params": f"model_path: {model_path}\n{more}"}).items():
        page.get_by_label(label.replace("_", " "), exact=True).fill(value)
    press(page, "Next: check and quote")


def test_from_photos_to_a_lora_that_loads_through_reloads_a_restart_and_a_stop(page, console, tiny, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    files = [photo(Path(f"mine/{n}.jpg"), size, n) for n, size in enumerate([(640, 480), (480, 640), (512, 512)])]
    Path("mine/0.txt").write_text("an astronuat")
    Path("mine/broken.jpg").write_text("no picture")
    server = console()
    open_data(page, server.url)
    choose_files(page.locator("#picture-files"), [*files, "mine/0.txt", "mine/broken.jpg"])
    expect(tile(page, "broken.jpg")).to_contain_text("not an image or clip that can be read")
    caption_field(page, "0.jpg").fill("an astronaut")
    caption_field(page, "1.jpg").fill(TRICKY_CAPTION)
    page.reload()
    expect(caption_field(page, "1.jpg")).to_have_value(TRICKY_CAPTION)

    more = "save_every: 20\nsample_every: 20"
    fill_settings(page, tiny("flux_dev"), "This computer", more, Trigger_word="ohwx", Steps="100,000")
    expect(page.locator("#checklist")).to_contain_text("Nothing starts until you press Start")
    assert Client().jobs() == []
    page.locator("#start").dblclick()

    expect(page.locator("#job-previews")).to_contain_text(re.compile("step [1-9]"), timeout=300_000)
    expect(page.locator("#job-charts")).to_contain_text("Training loss")
    assert page.locator("#job-previews img").first.evaluate("img => img.decode().then(() => img.naturalWidth)") == 64
    check_layout(page, "journey-running")
    server.kill()
    server.start()
    page.reload()
    expect(page.locator("#job-progress")).to_contain_text("of 100,000")
    press(page, "Stop and save")
    expect(page.locator("#job-badge")).to_have_text("Stopped", timeout=300_000)
    (job,) = Client().jobs()
    stopped_at = job.status.step
    page.get_by_label("Total steps").fill(str(stopped_at + 5))
    expect(page.locator("#resume-quote")).to_contain_text(f"to step {stopped_at + 5:,}")
    press(page, "Resume")
    expect(page.locator("#job-badge")).to_have_text("Finished", timeout=300_000)
    lora = download(page)

    assert job.status.result["resumed_from_step"] == stopped_at >= 20
    pipeline = load_pipeline(tiny("flux_dev"))
    pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
    assert any(torch.any(weight) for name, weight in pipeline.transformer.named_parameters() if "lora_B" in name)
    with page.expect_popup() as opened:
        press(page, "Report")
    expect(opened.value.locator("#dataset")).to_contain_text("ohwx an astronaut")
    assert page.title() == f"{job.name} · lorapod"

    press(page, "Data")
    press(page, "Remove all")
    expect(page.locator(".tile")).to_have_count(0)
    press(page, "History")
    assert page.locator(".job img").evaluate("img => img.decode().then(() => img.naturalWidth)")
    check_layout(page, "journey-history")
    press(page, "Use as a start")
    press(page, "Use its pictures and settings")
    expect(caption_field(page, "1.jpg")).to_have_value(TRICKY_CAPTION)


@pytest.mark.parametrize(
    ("laptop", "run_on"), [("hf", "A rented pod"), ("s3", "A serverless endpoint")], indirect=["laptop"]
)
def test_the_same_job_runs_on_runpod_and_ends_with_the_tab_closed(page, console, laptop, run_on, tiny, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    laptop.cloud.image_env = {"LORAPOD_PARAM_MODEL_PATH": str(tiny("flux_dev")), "FOREIGN_FOLDER": str(laptop.folder)}
    if laptop.store.kind == "hf":  # No pod is rented for weights that the Hub does not have.
        laptop.store.hub.repo("me/my-flux").mkdir(parents=True)
    url = console().url
    open_data(page, url)
    choose_files(page.locator("#picture-files"), shutil.make_archive("photos", "zip", "photos"))
    expect(page.locator(".tile")).to_have_count(2)
    place = {"Endpoint": "abc123"} if "endpoint" in run_on else {"GPU": "H100"}
    fill_settings(page, "me/my-flux", run_on, Steps="4", **place)
    expect(page.locator("#checklist li.failed").first).to_contain_text("The RunPod key is not set")
    page.get_by_label("RunPod key").fill(KEY)
    press(page, "Check and save")
    expect(page.locator(".quote-figures")).to_contain_text("$")
    page.locator("#start").dblclick()
    expect(page).to_have_url(re.compile("/jobs/"))
    assert not any(secret in page.content() for secret in (KEY, WRITE_TOKEN))
    page.goto("about:blank")

    eventually(lambda: list(laptop.folder.glob("state/console/output/*/*/result.json")), 300)
    page.goto(url)
    lora = download(page)
    load_pipeline(tiny("flux_dev")).load_lora_weights(lora.parent, weight_name=lora.name)
    assert len(laptop.cloud.pods) + len(laptop.endpoint.accepted) == 1
    assert laptop.cloud.pods_left == []
    expect(page.get_by_role("link", name="Files on Hugging Face")).to_have_count(int(laptop.store.kind == "hf"))


def test_the_demo_works_with_no_gpu_no_keys_and_no_home(page, console, tmp_path, monkeypatch):
    for name in ("RUNPOD_API_KEY", "LORAPOD_STORE", "LORAPOD_HOME", "LORAPOD_WORKSPACE", "AWS_ACCESS_KEY_ID"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", "/dev/null")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("LORAPOD_WORKSPACE", "/dev/null/workspace")
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", "/runpod-volume")
    page.goto(console().url)
    expect(page.get_by_text(f"kept in {tmp_path}/lorapod-").first).to_be_visible()
    press(page, "Try the demo")
    page.locator("#start").click()

    assert download(page).stat().st_size > 0
    check_layout(page, "demo-done")
    press(page, "Compare saves")
    expect(page.locator("main img[src*='/samples/']").first).to_be_visible()
    check_layout(page, "demo-saves")
    press(page, "History")
    expect(page.locator(".job h2 .badge")).to_have_text("Demo")
    expect(page.get_by_role("link", name="Use as a start")).to_have_count(0)
