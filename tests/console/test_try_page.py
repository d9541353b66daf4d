"""Trying a LoRA: on the real toy, and on the stand-in for RunPod."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from lorapod.client import Client
from lorapod.client.generation_history import tries_folder
from lorapod.console.home import set_up_home
from lorapod.console.server import serve
from lorapod.console.try_form import TryForm
from lorapod.demo.request import write_demo
from tests.support import eventually
from tests.support.console import Tab, check_layout, choose_files, press
from tests.support.media import clip, photo, photos
from tests.support.weights import model_folder


def token_in(update):
    return re.search(r'name="token" value="([^"]+)"', update["fragments"]["try-quote"])[1]


@pytest.fixture
def trained(laptop):
    """A job that has finished on an endpoint, which then has no worker for further requests."""
    job = laptop.submit("endpoint", trigger_word="ohwx")
    assert job.wait(300).state == "finished", job.status.detail
    laptop.cloud.has_workers = False
    return job


@pytest.mark.browser
def test_the_demos_toy_is_tried_without_a_key(tmp_path, monkeypatch, url, page):
    request = write_demo(tmp_path)
    request["params"] |= {"steps": 2, "sample_every": 2, "batch_size": 1, "sample_prompts": ["ohwx on sand"]}
    job = Client().submit(Client().prepare(request))
    assert job.wait(600).state == "finished", job.status.detail
    page.goto(f"{url}/jobs/{job.id}/saves")
    page.get_by_role("link", name="Try", exact=True).click()
    expect(page.get_by_label("Prompts")).to_have_value("ohwx on sand")
    check_layout(page, "try-empty")

    page.get_by_label("Strengths").fill("0,8")
    expect(page.get_by_label("Strengths")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Strengths").fill("0.8")
    press(page, "Get a quote")
    expect(page.get_by_role("button", name="Generate 1 picture")).to_be_visible()
    page.get_by_label("Strengths").fill("0.5 1")
    expect(page.get_by_role("button", name="Generate")).to_have_count(0)
    press(page, "Get a quote")
    expect(page.locator("#try-quote")).to_contain_text("Free")
    assert Client().jobs("generate") == []
    check_layout(page, "try-quote")
    page.get_by_role("button", name="Generate 2 pictures").dblclick()
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    page.reload()

    expect(page.locator("figcaption .note")).to_have_text(
        [re.compile(rf"Strength {strength} · step 2 · seed\s\d+") for strength in ("0.5", "1")], timeout=300_000
    )
    expect(page.locator("#active-tries")).to_be_empty()
    check_layout(page, "try-results")
    with page.expect_download() as download:
        press(page, "Download")
    assert Image.open(download.value.path()).size == (64, 64)

    (generation,) = Client().jobs("generate")
    folder = generation.folder
    (Client().services.home / "generations" / generation.id / "job.json").unlink()  # as happens to an old record
    page.reload()
    expect(page.locator("figure img")).to_have_count(2)
    page.goto("about:blank")
    job.delete()
    assert not folder.parent.exists()


def test_a_paid_try_is_sent_once_has_a_cap_and_can_be_cancelled(laptop, trained, tab):
    address = f"/jobs/{trained.id}/try"
    form = tab.fragments(f"{address}/form?step=4")["try-form"]
    assert all(text in form for text in ('"endpoint" selected', 'value="abc123"', '"4" selected', "ohwx on a beach"))
    picture = {"pictures": ("a.png", b"no picture")}
    fields = {"prompts": "ohwx", "step": "4", "where": "endpoint", "endpoint": "abc123", "max_cost_usd": "0.75"}
    refusal = tab.post(f"{address}/quote", data=fields, files=picture).json()
    assert "a.png is not a picture" in refusal["fragments"]["pictures-error"]
    assert tab.refusal(f"{address}/quote", **fields, needs_picture="true") == "Check Input picture."

    old_token = token_in(tab.update(f"{address}/quote", **fields))
    token = token_in(tab.update(f"{address}/quote", **fields))
    assert "out of date" in tab.update(address, token=old_token)["notice"]
    assert len(laptop.endpoint.accepted) == 1
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: tab.update(address, token=token), range(3)))

    _, sent = (body["input"]["params"] for body in laptop.endpoint.accepted)
    assert (sent["step"], sent["max_cost_usd"]) == ([4], 0.75)
    assert "cap $0.75" in tab.fragments(f"{address}/gallery")["active-tries"]
    (generation,) = Client().jobs("generate")
    tab.update(f"{address}/{generation.name}/cancel")
    eventually(lambda: "It was stopped, with 0 of 1 done" in tab.fragments(f"{address}/gallery")["tries"])


def test_a_try_is_followed_after_a_restart(laptop, trained):
    address = f"/jobs/{trained.id}/try"
    with serve(*set_up_home(), "127.0.0.1", 0) as url, Tab(url) as tab:
        quote = tab.update(f"{address}/quote", prompts="ohwx", where="endpoint", endpoint="abc123")
        tab.update(address, token=token_in(quote))
    (generation,) = Client().jobs("generate")
    assert generation.status.max_cost_usd > 0

    with serve(*set_up_home(), "127.0.0.1", 0) as url, Tab(url) as tab:
        assert "Cancel" in tab.fragments(f"{address}/gallery")["active-tries"]
        laptop.cloud.has_workers = True  # The quick trainer cannot generate, so the request then fails.
        eventually(lambda: "box failed" in tab.fragments(f"{address}/gallery")["tries"])
    assert len(laptop.endpoint.accepted) == 2


@pytest.mark.browser
@pytest.mark.parametrize("laptop", ["folder"], indirect=True)
def test_an_edit_takes_a_picture_and_a_clip_plays(laptop, url, page, monkeypatch):
    laptop.train_here()
    monkeypatch.setenv("LORAPOD_PARAM_MODEL_PATH", str(model_folder(laptop.folder / "edit", "qwen_image_edit")))
    before = photos(laptop.folder / "before")
    request = laptop.request(control_path=str(before), sample_prompts=[]) | {"model": "qwen_image_edit"}
    job = Client().submit(Client().prepare(request))
    assert job.wait(300).state == "finished", job.status.detail
    earlier = tries_folder(Client().services.home / "console", job.id) / "earlier"
    earlier.mkdir(parents=True)
    clip(earlier / "001.mp4")
    images = [{"file": "a/001.mp4", "prompt": "as in https://example.test/?style=oil"}]
    (earlier / "result.json").write_text(json.dumps({"images": images, "warnings": []}))

    page.goto(f"{url}/jobs/{job.id}/try")
    expect(page.get_by_label("Prompts")).to_have_value(images[0]["prompt"])
    assert page.locator("video").evaluate("video => video.play().then(() => video.videoWidth)") > 0
    press(page, "Get a quote")
    expect(page.locator("#pictures-error")).to_have_text("Choose a picture to start from.")
    check_layout(page, "try-edit")
    choose_files(page.get_by_label("Input picture"), photo(Path("mine.png")))
    page.get_by_label("Runs on").select_option("endpoint")
    expect(page.locator("#endpoint")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Runs on").select_option("local")
    monkeypatch.setattr(Client, "submit", lambda _, offer: offers.append(offer) or job)
    offers = []
    press(page, "Get a quote")
    press(page, "Generate 1 picture")

    expect(page.locator("#try-quote")).to_be_empty()
    (offer,) = offers
    assert Image.open(offer.sent["params"]["prompts"][0]["ctrl_img"]).tobytes() == Image.open("mine.png").tobytes()


@pytest.mark.parametrize(
    ("field", "text"),
    [
        *(("strength", text) for text in ("0,8", "strong", "1000", "nan")),
        ("prompts", " \n"),
        ("prompts", "a\n" * 101),
        ("seed", "-1"),
        ("width", "5"),
        ("max_cost_usd", "0"),
        ("endpoint", " "),
    ],
)
def test_a_bad_value_is_marked_at_its_field(field, text):
    good = {"prompts": "ohwx", "strength": "0.6,0.8, 1", "where": "endpoint", "endpoint": "abc123"}
    assert list(TryForm(**good | {field: text}).problems()) == [field]
