"""Captions that are written before training. An endpoint's requests go to the real action, in this process."""

import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.client import test_captioning
from tests.support import eventually
from tests.support.console import caption_field, check_layout, open_data, press
from tests.support.footage import shot, write_video
from tests.support.media import photo
from tests.support.pages import parsed
from tests.support.uploads import captions, id_of, upload

caption_model = test_captioning.caption_model
caption_model_folder = test_captioning.caption_model_folder
endpoint = test_captioning.endpoint
bench = test_captioning.bench
FORM = {"trigger_word": "ohwx", "endpoint": "abc123"}


@pytest.fixture
def dataset(endpoint, states, url):
    dataset = states[-1].dataset
    for name, width in {"a.png": 64, "a.jpg": 72, "b.png": 80}.items():
        upload(dataset, {name: photo(Path(name), (width, 48)).read_bytes()})
    return dataset


def quoted(tab):
    return FORM | {
        "token": parsed(tab.update("/data/captions/quote", **FORM)["fragments"]["caption-quote"])[0].get("value")
    }


def outcome(tab):
    eventually(lambda: not tab.get("/data/tiles").json()["is_busy"])
    return tab.fragments("/data/tiles")["caption-status"]


@pytest.mark.browser
def test_captions_are_quoted_written_once_and_never_replace_the_users(endpoint, dataset, url, page, monkeypatch):
    go_on = threading.Event()
    status = endpoint.queue.status
    monkeypatch.setattr(endpoint.queue, "status", lambda job_id: go_on.wait() and status(job_id))
    open_data(page, url)
    page.get_by_text("Write the missing captions").click()
    page.get_by_label("Trigger word").fill("ohwx")
    page.get_by_label("Endpoint").fill("abc123")
    press(page, "Get a quote")
    expect(page.locator(".quote-figures")).to_contain_text("$")
    check_layout(page, "data-caption-quote")
    assert endpoint.queue.accepted == []

    page.get_by_role("button", name="Write 3 captions").dblclick()
    caption_field(page, "b.png").fill("my own")
    eventually(lambda: page.wait_for_timeout(20) or captions(dataset)[2] == ("b.png", "my own"))
    go_on.set()

    expect(page.locator("#caption-status")).to_contain_text("Wrote 2 captions")
    expect(caption_field(page, "a.jpg")).to_have_value(bench(72))
    assert captions(dataset) == [("a.png", bench(64)), ("a.jpg", bench(72)), ("b.png", "my own")]
    assert len(endpoint.queue.accepted) == 1
    press(page, "Next: settings")
    expect(page.get_by_label("Trigger word")).to_have_value("ohwx")


def test_captions_reach_their_own_concept_and_part_of_a_video(endpoint, dataset, tab):
    write_video(Path("walk.mp4"), shot(0, 20))
    upload(dataset, {"walk.mp4": Path("walk.mp4").read_bytes()})
    tab.update("/settings/fields", kind="video", num_frames="9", store="hf://me/loras")
    tab.update("/data/concepts")
    dataset.save_concept(dataset.record.concepts[1].changed(is_reg=True))
    dataset.move([id_of(dataset, "a.jpg")], dataset.record.concepts[1].id)

    tab.update("/data/captions/write", **quoted(tab))

    assert "Wrote 5 captions" in outcome(tab)
    assert captions(dataset)[:2] == [("a.png", bench(64)), ("a.jpg", "A dog 72.")]
    assert len(dataset.record.items[3].window_captions) == 2
    assert "already" in tab.update("/data/captions/quote", **FORM)["notice"]


def test_a_quote_for_another_dataset_sends_nothing_and_a_request_can_be_cancelled(endpoint, dataset, tab, monkeypatch):
    monkeypatch.setattr(endpoint.queue, "status", lambda job_id: {"status": "IN_QUEUE"})
    monkeypatch.setattr(endpoint.clock, "sleep", lambda seconds: None)
    cancelled = []
    monkeypatch.setattr(endpoint.queue, "cancel", cancelled.append)
    fields = quoted(tab)
    dataset.remove([id_of(dataset, "b.png")])
    assert "Nothing was sent" in tab.refusal("/data/captions/write", **fields)
    assert endpoint.queue.accepted == []

    tab.update("/data/captions/write", **quoted(tab))
    eventually(lambda: endpoint.queue.accepted)
    tab.update("/data/captions/cancel")

    assert "cancelled" in outcome(tab)
    assert len(cancelled) == 1


def test_without_a_gpu_or_an_endpoint_it_says_what_else_to_do(dataset, tab, monkeypatch):
    monkeypatch.delenv("LORAPOD_CAPTION_MODEL")
    message = tab.refusal("/data/captions/quote")
    assert '"Write missing captions"' in message
    assert "--" not in message
