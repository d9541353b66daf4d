"""Whole visits to the real console, in Chromium."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from lorapod.client import Client
from tests.support import eventually
from tests.support.cloud import KEY
from tests.support.console import check_layout
from tests.support.hub import WRITE_TOKEN
from tests.support.laptop import steps_in
from tests.support.media import photo, photos
from tests.support.pages import MARKUP
from tests.support.stock import load_pipeline

pytestmark = pytest.mark.browser
TRICKY_CAPTION = f"{MARKUP} </textarea> ${{7 * 7}} `"


def press(page, name):
    page.get_by_role("button", name=name).filter(visible=True).first.click()


def upload(page, files, zone=-1):
    expect(page.get_by_label("A person, object or style")).to_be_visible()
    expect(page.locator("#tiles p").first).to_be_visible()
    page.locator("input[type=file]").nth(zone).set_input_files(files)


def fill(page, **values):
    """Type into text boxes. Each keyword is the start of a label, with underscores for its spaces."""
    for label, value in values.items():
        page.get_by_role("textbox", name=re.compile(f"^{label.replace('_', ' ')}")).filter(visible=True).fill(value)


def fill_settings(page, model, more="", **values):
    press(page, "Next: settings")
    expect(page.locator("#about-model")).to_contain_text("Apache-2.0")
    page.get_by_label("Model", exact=True).click()
    page.get_by_role("option", name="FLUX.1 [dev]").click()
    expect(page.locator("#about-model")).to_contain_text("Commercial use is not allowed")
    press(page, "More settings")
    fill(page, Resolution="64", Other_params=f"model_path: {model}\n{more}", **values)


def get_quote(page):
    press(page, "Next: check and quote")
    expect(page.locator("#checklist")).to_contain_text("Nothing starts until you press Start")


def download(page, name="Download the LoRA"):
    with page.expect_download(timeout=300_000) as download_event:
        page.get_by_role("link", name=name).click(timeout=300_000)
    path = Path("downloads", download_event.value.suggested_filename)
    download_event.value.save_as(path)
    return path


def test_from_photos_to_a_lora_that_loads_through_reloads_a_restart_and_a_stop(page, console, tiny, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    files = [photo(Path(f"mine/{n}.jpg"), size, n) for n, size in enumerate([(640, 480), (480, 640), (512, 512)])]
    Path("mine/0.txt").write_text("an astronuat")
    Path("mine/broken.jpg").write_text("no picture")
    server = console()
    page.goto(server.url)
    expect(page.locator("#tiles")).to_contain_text("10 to 30")
    check_layout(page, "0-empty")

    upload(page, [*files, "mine/0.txt", "mine/broken.jpg"])
    expect(page.locator('[data-file="broken.jpg"]')).to_contain_text("not an image or clip that can be read")
    expect(page.locator('[data-file="2.jpg"] img')).to_be_visible()
    check_layout(page, "1-data")
    page.get_by_label("Caption of 0.jpg").fill("an astronaut")
    page.get_by_label("Caption of 1.jpg").fill(TRICKY_CAPTION)
    page.get_by_label("Remove broken.jpg").click()
    expect(page.locator("#tiles figure")).to_have_count(3)
    page.reload()
    expect(page.get_by_label("Caption of 1.jpg")).to_have_value(TRICKY_CAPTION)

    fill_settings(page, tiny("flux_dev"), "save_every: 20\nsample_every: 20", Trigger_word="ohwx", Steps="100000")
    page.get_by_label("This computer").check()
    press(page, "Copy as YAML or curl")
    expect(page.locator(".code textarea").first).to_have_value(re.compile("trigger_word: ohwx"))
    check_layout(page, "2-settings")
    get_quote(page)
    check_layout(page, "3-start")
    assert Client().jobs() == []
    page.locator("#start").dblclick()

    expect(page.locator("#previews")).to_contain_text("step 20")
    expect(page.locator("#curves")).to_contain_text("Training loss")
    expect(page.locator("#state")).to_contain_text(" left")
    expect(page.locator("#log")).to_contain_text("Starting lora_")
    assert page.locator("#previews img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 64
    check_layout(page, "4-running")
    page.reload()
    expect(page.locator("#state")).to_contain_text("of 100,000")
    server.kill()
    server.start()
    page.reload()
    press(page, "Stop and save")
    expect(page.get_by_role("link", name="Download the LoRA")).to_be_visible()
    check_layout(page, "5-stopped")
    (job,) = Client().jobs()
    stopped_at = job.status.step
    fill(page, Total_steps=str(stopped_at + 5))
    press(page, "Resume")
    expect(page.locator("#state .badge")).to_have_text("Finished")
    lora = download(page)
    check_layout(page, "6-done")

    assert job.status.result["resumed_from_step"] == stopped_at >= 20
    pipeline = load_pipeline(tiny("flux_dev"))
    pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
    assert any(torch.any(weight) for name, weight in pipeline.transformer.named_parameters() if "lora_B" in name)
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Report").click()
    expect(opened.value.locator("#dataset")).to_contain_text("ohwx an astronaut")
    assert page.title() == "lorapod"

    page.get_by_role("tab", name="Data").click()
    press(page, "Remove all")
    expect(page.locator("#tiles figure")).to_have_count(0)
    page.get_by_role("tab", name="History").click()
    expect(page.locator("#history li")).to_have_count(1)
    check_layout(page, "7-history")
    press(page, "Copy to a new job")
    expect(page.get_by_label("Caption of 0.jpg")).to_have_value("an astronaut")
    page.get_by_role("tab", name="Settings").click()
    expect(page.get_by_role("textbox", name="Spending cap").filter(visible=True)).to_have_value("5")


@pytest.mark.parametrize(
    ("laptop", "run_on"), [("hf", "A rented pod"), ("s3", "A serverless endpoint")], indirect=["laptop"]
)
def test_the_same_job_runs_on_runpod_and_ends_with_the_tab_closed(page, console, laptop, run_on, tiny, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    laptop.cloud.image_env = {"LORAPOD_PARAM_MODEL_PATH": str(tiny("flux_dev")), "FOREIGN_FOLDER": str(laptop.folder)}
    if laptop.store.kind == "hf":  # No pod is rented for weights that the Hub does not have.
        laptop.store.hub.repo("me/my-flux").mkdir(parents=True)
    url = console().url
    page.goto(url)
    upload(page, [shutil.make_archive("photos", "zip", "photos")])
    expect(page.locator("#tiles figure")).to_have_count(2)
    fill_settings(page, "me/my-flux", Steps="4")
    page.get_by_label(run_on).check()
    if "endpoint" in run_on:
        fill(page, Endpoint_id="abc123")
    else:
        fill(page, GPU="H100")
    press(page, "Next: check and quote")
    expect(page.locator("#checklist li.failed").first).to_contain_text("RUNPOD_API_KEY is not set")
    expect(page.locator("#start")).to_be_disabled()
    press(page, "Set a key")
    page.get_by_label("RunPod API key").fill(KEY)
    check_layout(page, "8-not-ready")
    press(page, "Save and check again")
    expect(page.locator("#checklist h2")).to_have_text(re.compile(r"About .* and \$"))
    check_layout(page, "9-quote")
    page.locator("#start").dblclick()
    expect(page.locator("#state")).to_contain_text("so far")
    assert not any(secret in page.content() for secret in (KEY, WRITE_TOKEN))
    page.goto("about:blank")

    eventually(lambda: list(laptop.folder.glob("state/console/output/*/result.json")), 300)
    page.goto(url)
    lora = download(page)
    load_pipeline(tiny("flux_dev")).load_lora_weights(lora.parent, weight_name=lora.name)
    assert len(laptop.cloud.pods) + len(laptop.endpoint.accepted) == 1
    assert laptop.cloud.pods_left == []
    expect(page.get_by_role("link", name="Files on Hugging Face")).to_have_count(int(laptop.store.kind == "hf"))


def test_a_bad_zip_is_named_and_costs_no_other_file_and_edit_pairs_show(page, console):
    Path("bad.zip").write_bytes(Path(shutil.make_archive("good", "zip", "photos")).read_bytes()[:500])
    page.goto(console().url)
    upload(page, ["bad.zip", "photos/0.png", "photos/1.png"])
    expect(page.get_by_role("alert").filter(has_text="bad.zip")).to_be_visible()
    expect(page.locator("#tiles figure")).to_have_count(2)
    fill(page, Or_add_files_from_a_link="/etc")
    press(page, "Add link")
    expect(page.locator("#tiles")).to_contain_text("This is not a link")

    page.get_by_label("An edit", exact=True).check()
    expect(page.locator("input[type=file]")).to_have_count(2)
    upload(page, [photos(Path("before"), 1, first=2) / "0.png"], zone=0)
    expect(page.locator('[data-file="0.png"] img')).to_have_count(2)
    expect(page.locator('[data-file="1.png"]')).to_contain_text("has no 'before' image")
    check_layout(page, "10-pairs")


def test_a_job_from_the_command_line_can_be_opened(page, console, laptop):
    laptop.submit("local").wait(300)
    page.goto(console().url)
    page.get_by_role("tab", name="History").click()
    press(page, "Open")

    assert steps_in(download(page)) == 6


def test_a_wrong_password_stays_out(page, console, monkeypatch):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    page.goto(console().url)

    def log_in(password):
        page.get_by_label("username").fill("me")
        page.get_by_label("password").fill(password)
        press(page, "Login")

    log_in("a wrong password")
    expect(page.get_by_text("Incorrect Credentials")).to_be_visible()
    check_layout(page, "11-login")
    log_in("a long password")
    expect(page.get_by_role("tab", name="Data")).to_be_visible()


def test_the_demo_works_with_no_gpu_no_keys_and_no_home(page, console, tmp_path, monkeypatch):
    for name in ("RUNPOD_API_KEY", "LORAPOD_STORE", "LORAPOD_HOME", "LORAPOD_WORKSPACE", "AWS_ACCESS_KEY_ID"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", "/dev/null")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("LORAPOD_WORKSPACE", "/dev/null/workspace")
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", "/runpod-volume")
    page.goto(console().url)
    expect(page.get_by_text(f"kept in {tmp_path}/lorapod-")).to_be_visible()
    press(page, "Try the demo")
    expect(page.locator("#checklist")).to_contain_text("Nothing starts until you press Start")
    check_layout(page, "12-demo")
    page.locator("#start").click()

    assert download(page).stat().st_size > 0
    expect(page.locator("#previews img")).to_have_count(14)
    check_layout(page, "13-demo-done")
