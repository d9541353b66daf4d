"""History: its list, deleting a job, and starting a new job from an earlier one."""

import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lorapod.client import Client
from lorapod.console.pages import history
from tests.client.fakes import no_answer
from tests.client.worlds import running_job
from tests.support import eventually
from tests.support.console import caption_field, check_layout, download, press
from tests.support.laptop import steps_in
from tests.support.media import photos
from tests.support.uploads import captions, picture, upload

on_this_computer = pytest.mark.parametrize("laptop", ["folder"], indirect=True)


def row(page, name):
    return page.locator(f'.job[data-name="{name}"]')


def finished_job(laptop, **params):
    job = laptop.submit("local", **params)
    assert job.wait(300).state == "finished"
    return job


@on_this_computer
@pytest.mark.browser
def test_jobs_from_the_command_line_are_shown_opened_compared_and_deleted(laptop, url, page):
    page.goto(f"{url}/history")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    check_layout(page, "history-empty")
    for name in ("anna", "ben"):
        finished_job(laptop, name=name)

    expect(row(page, "ben")).to_contain_text("Finished")
    for name in ("anna", "ben"):
        row(page, name).get_by_label("Compare").check()
        assert page.request.get(url + row(page, name).locator("img").get_attribute("src")).text() == "6 0"
    check_layout(page, "history")
    press(page, "Compare side by side")
    expect(page.locator("#comparison")).to_contain_text("anna")
    press(page, "History")
    press(page, "Open anna")
    assert steps_in(download(page)) == 6

    press(page, "History")
    page.get_by_label("Delete anna").click()
    expect(page.locator(".job")).to_have_count(1)
    assert [job.name for job in Client().jobs()] == ["ben"]
    assert [path for path in laptop.folder.parent.rglob("anna*/**/*") if path.is_file()] == []


@pytest.mark.browser
def test_history_opens_while_runpod_is_down_and_its_states_stay_true(world, url, page, monkeypatch):
    def hang_and_fail(*_):
        give_up.wait()
        raise no_answer()

    give_up = threading.Event()
    job = running_job(world)
    with monkeypatch.context() as outage:
        outage.setattr(world.rest, "pods", hang_and_fail)
        outage.setattr(world.rest, "pod", hang_and_fail)
        page.goto(f"{url}/history")
        expect(row(page, "n")).to_contain_text("Step 2 of 6")
        give_up.set()
        expect(page.locator("#history-trouble")).to_contain_text("may be out of date")
    expect(page.locator("#history-trouble")).to_be_hidden()

    job.cancel()
    world.pod_returns("pod1", 4, "terminated")
    world.clock.sleep(60)
    expect(row(page, "n").locator(".badge")).to_have_text("Stopped")
    job.resume()
    world.clock.sleep(60)
    expect(row(page, "n").locator(".badge")).to_have_text("Starting")
    expect(row(page, "n")).to_contain_text("Step 4 of 6")

    other = page.context.new_page()
    other.goto(f"{url}/jobs/{job.id}")
    page.get_by_label("Delete n").click()
    expect(other.get_by_role("heading", name="This is not available")).to_be_visible()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert world.rest.pods() == []


@on_this_computer
@pytest.mark.browser
def test_a_job_is_used_as_a_start_with_its_own_pictures_after_its_changes_are_shown(
    laptop, states, url, page, monkeypatch
):
    finished_job(laptop, dataset_path="photos")
    monkeypatch.chdir(photos(laptop.folder / "elsewhere/photos", 3, first=2).parent)
    upload(states[-1].dataset, {"mine.png": picture(1), "mine.txt": "keep me"})
    page.goto(f"{url}/settings")
    page.get_by_label("Steps", exact=True).fill("500")
    press(page, "History")
    press(page, "Use as a start")

    expect(page.locator("#changes")).to_contain_text("Steps: from 500 to 6")
    expect(page.locator("#changes")).to_contain_text("Run on: from a rented pod to this computer")
    check_layout(page, "reuse")
    press(page, "Use its pictures and settings")
    expect(page.locator(".tile .name b")).to_have_text(["0.png", "1.png"])
    press(page, "Undo")
    expect(caption_field(page, "mine.png")).to_have_value("keep me")
    press(page, "Next: settings")
    expect(page.get_by_label("Steps", exact=True)).to_have_value("6")


@on_this_computer
def test_a_job_whose_pictures_are_gone_changes_nothing_but_gives_its_settings(laptop, states, tab):
    job = finished_job(laptop)
    shutil.rmtree("photos")
    upload(states[-1].dataset, {"mine.png": picture(1)})

    assert "is not on this computer" in tab.refusal(f"/jobs/{job.id}/reuse", with_pictures=True)
    assert states[-1].drafts.of("tab-1").form.steps == ""
    tab.update(f"/jobs/{job.id}/reuse")
    assert states[-1].drafts.of("tab-1").form.steps == "6"
    assert captions(states[-1].dataset) == [("mine.png", "")]


@on_this_computer
def test_a_new_job_gets_the_captions_that_were_written_for_the_earlier_one(laptop, states, tab):
    job = finished_job(laptop, caption="missing")
    job.fetch()
    Path(job.folder, "captions").mkdir()
    Path(job.folder, "captions/1.txt").write_text("as it was written")

    tab.update(f"/jobs/{job.id}/reuse", with_pictures=True)

    assert captions(states[-1].dataset) == [("0.png", "picture number 0"), ("1.png", "as it was written")]


def test_a_remote_job_gets_a_thumbnail_and_a_long_history_has_pages(laptop, tab, monkeypatch):
    monkeypatch.setattr(history, "PAGE_SIZE", 1)
    assert laptop.submit("endpoint", name="remote").wait(300).state == "finished"
    finished_job(laptop)

    assert 'data-name="remote"' not in tab.get("/history").text
    eventually(lambda: "/files/samples/" in tab.get("/history?page_number=2").text)
    assert list(laptop.folder.rglob("remote*.safetensors")) == []
