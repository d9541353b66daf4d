"""A job's page and the bar of running jobs, with jobs in the client's in-memory world."""

import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lorapod.client import JobError
from lorapod.client.job_folders import JobFolder
from lorapod.console.home import set_up_home
from lorapod.console.job_watchers import JobWatchers
from lorapod.console.server import serve
from tests.client.fakes import no_answer
from tests.client.worlds import running_job
from tests.support import eventually
from tests.support.console import Tab, check_layout, download, press
from tests.support.laptop import steps_in
from tests.support.pages import parsed


def text_of(tab, job, part):
    return tab.fragments(f"/jobs/{job.id}/state")[part]


def stopped_job(world, step=4):
    job = running_job(world)
    job.cancel()
    world.pod_returns("pod1", step, "terminated")
    assert world.poll_after(3, job).state == "stopped"
    return job


def job_with_kept_pod(world):
    job = running_job(world)
    world.pod_reaches("pod1", 6)
    world.poll_after(3, job)
    world.rest.stop_pod("pod1")
    assert world.poll_after(3, job).kept_pods == ["pod1"]
    return job


def quote(tab, job, **typed):
    """Return the form's fields with the token of their quote, and all the parts that came with it."""
    parts = tab.get(f"/jobs/{job.id}/resume", params=typed).json()["fragments"]
    return typed | {"token": parsed(parts["resume-quote"]).find(".//input").get("value")}, parts


def refuse(*_):
    raise no_answer()


@pytest.mark.browser
def test_a_stop_shows_at_once_in_every_tab_and_says_what_was_kept(world, url, page, monkeypatch):
    job = running_job(world)
    world.pod_reaches("pod1", 3, stored_step=2, eta_seconds=200, loss=0.25)
    other = page.context.new_page()
    other.goto(f"{url}/jobs/{job.id}/files/nothing")
    expect(other.locator(".running-bar")).to_contain_text("Step 3 of 6 · $")
    check_layout(other, "missing-file")
    other.locator(".running-bar").click()
    page.goto(f"{url}/jobs/{job.id}")
    expect(page.locator("#job-progress")).to_contain_text("3 min 20 s")
    check_layout(page, "running")
    expect(page.locator(".running-bar")).to_have_count(0)
    answer = threading.Event()
    put = world.store.put
    monkeypatch.setattr(world.store, "put", lambda *files, **options: answer.wait() and put(*files, **options))

    press(page, "Stop and save")

    for each in (page, other):
        expect(each.locator("#job-badge")).to_have_text("Stopping")
    expect(page.locator("#job-buttons")).to_contain_text("since its save of step 2 is lost")
    check_layout(page, "stopping")
    answer.set()
    world.pod_returns("pod1", 4, "terminated")
    expect(other.locator("#job-notices")).to_contain_text("The save of step 4 is kept.")
    assert steps_in(download(other)) == 4


@pytest.mark.browser
def test_a_resume_is_checked_as_it_is_typed_quoted_sent_once_and_forgotten(world, url, page):
    job = stopped_job(world)
    page.goto(f"{url}/jobs/{job.id}")
    steps = page.get_by_label("Total steps")
    cap = page.get_by_label("Spending cap")
    button = page.get_by_role("button", name="Resume")

    steps.fill("3")
    expect(page.locator("#resume-steps-error")).to_contain_text("has already trained 4 steps")
    expect(steps).to_have_attribute("aria-invalid", "true")
    expect(button).to_be_disabled()
    cap.fill("77")
    page.goto(f"{url}/static/icon.svg")
    page.go_back()
    expect(page.locator("#resume-quote")).to_contain_text("from step 4 to step 6")
    expect(steps).to_have_value("")
    expect(cap).to_have_value("")

    steps.fill("1,000")
    cap.fill("50")
    expect(page.locator("#resume-quote")).to_contain_text("from step 4 to step 1,000")
    expect(page.locator("#resume-quote")).to_contain_text("$50.00")
    check_layout(page, "resume")
    button.dblclick()
    expect(page.locator("#job-progress")).to_contain_text("Step 4 of 1,000")
    expect(steps).to_be_hidden()
    assert len(world.rest.bodies) == 2

    press(page, "Stop without saving")
    expect(page.locator("#job-badge")).to_have_text("Stopped")
    expect(button).to_be_enabled()
    expect(steps).to_have_value("")
    expect(cap).to_have_value("")
    assert world.rest.pods_left == {}

    job.resume()  # as the command line would
    expect(page.locator("#job-badge")).to_have_text("Starting")
    world.pod_reaches("pod3", 5)
    expect(page.locator("#job-progress")).to_contain_text("Step 5 of 1,000")


@pytest.mark.browser
def test_files_that_are_here_download_while_the_store_is_down_and_a_missing_one_gets_a_message(world, url, page):
    job = running_job(world)
    world.pod_finishes("pod1")
    world.poll_after(3, job)
    world.store.is_down = True
    page.goto(f"{url}/jobs/{job.id}")
    expect(page.locator("#job-notices")).to_contain_text("The store is down.")

    world.store.is_down = False
    assert steps_in(download(page)) == 6
    expect(page.locator("#job-notices")).not_to_contain_text("The store is down.")
    world.store.is_down = True
    with serve(*set_up_home(), "127.0.0.1", 0) as restarted:
        page.goto(f"{restarted}/jobs/{job.id}")
        assert steps_in(download(page)) == 6

        next(Path("laptop/console").rglob("*.safetensors")).unlink()
        press(page, "Download the LoRA")
        expect(page.locator("main")).to_contain_text("n_6.safetensors is not on this computer")
        world.store.is_down = False
        press(page, "Back to the job")
        assert steps_in(download(page)) == 6


@pytest.mark.browser
def test_a_kept_pod_is_shown_with_its_cost_and_is_not_started_unasked(world, url, page, tab):
    job = job_with_kept_pod(world)
    page.goto(f"{url}/jobs/{job.id}")
    expect(page.locator("#job-kept")).to_contain_text("only copy of a LoRA. Its volume costs $")
    check_layout(page, "kept-pod")
    assert "Its pod is kept · $" in tab.fragments("/running")["running"]
    assert world.rest.pods_left["pod1"].status == "EXITED"

    world.rest.start_pod("pod1")  # as on RunPod's own site
    expect(page.locator("#job-badge")).to_have_text("Recovering its LoRA")
    assert "is billed" in tab.fragments("/running")["running"]

    press(page, "Discard it and remove the pod")
    expect(page.locator("#job-kept")).to_be_hidden()
    assert world.rest.pods_left == {}


def test_a_kept_pods_lora_is_recovered_and_offered(world, tab, monkeypatch):
    job = job_with_kept_pod(world)
    monkeypatch.setattr(world.rest, "start_pod", lambda pod_id: world.pod_recovers(pod_id, 6))

    tab.update(f"/jobs/{job.id}/commands/recover")

    eventually(lambda: "n_6.safetensors" in text_of(tab, job, "job-buttons"))
    assert tab.fragments("/running")["running"] == ""


def test_a_discard_from_a_stale_tab_leaves_a_resumed_job_running(world, tab):
    job = job_with_kept_pod(world)
    job.resume()

    tab.update(f"/jobs/{job.id}/commands/discard")

    world.pod_reaches("pod2", 3)
    eventually(lambda: "Step 3 of 6" in text_of(tab, job, "job-progress"))
    assert job.status.state == "running"


def test_a_stop_that_fails_says_that_billing_goes_on_and_is_tried_again(world, tab, monkeypatch):
    job = world.submit("endpoint")
    with monkeypatch.context() as outage:
        outage.setattr(world.queue, "cancel", refuse)
        tab.update(f"/jobs/{job.id}/commands/stop")
        eventually(lambda: "has not stopped, and it is still billed" in text_of(tab, job, "job-notices"))

    eventually(lambda: "Nothing was saved yet." in text_of(tab, job, "job-notices"))
    assert "still billed" not in text_of(tab, job, "job-notices")


def test_the_page_opens_while_runpod_does_not_answer(world, tab, monkeypatch):
    job = running_job(world)
    answer = threading.Event()
    monkeypatch.setattr(world.rest, "pods", lambda: answer.wait() and refuse())

    assert "Step 2 of 6" in tab.get(f"/jobs/{job.id}").text
    assert "Step 2 of 6" in tab.fragments("/running")["running"]
    missing = tab.get("/jobs/9-<b>x", headers={"Accept": "text/html"})
    assert "There is no job" in missing.text

    answer.set()
    eventually(lambda: "may be out of date" in text_of(tab, job, "job-notices"))


@pytest.mark.parametrize(
    ("typed", "field"),
    [
        *(({"steps": steps}, "steps") for steps in ("4", "0", "-5", "+", "many", "1.5", "+1.5", "2.000", "9" * 30)),
        *(({"cap": cap}, "cap") for cap in ("0", "0.00001", "-1", "<b>", "nan", "$")),
    ],
)
def test_a_bad_limit_is_marked_at_its_field_and_sends_nothing(world, tab, typed, field):
    job = stopped_job(world)

    fields, parts = quote(tab, job, **typed)

    assert [name for name in ("steps", "cap") if parts[f"resume-{name}-error"]] == [field]
    assert "<b>" not in parts[f"resume-{field}-error"]
    tab.refusal(f"/jobs/{job.id}/resume", **fields)
    assert len(world.rest.bodies) == 1


def test_a_cap_that_is_below_the_quote_gets_a_warning(world, tab):
    job = stopped_job(world)
    assert "too low" in quote(tab, job, steps="20,000", cap="1")[1]["resume-quote"]
    assert "too low" not in quote(tab, job, steps="20,000")[1]["resume-quote"]


def test_only_the_limits_that_were_quoted_are_sent(world, tab):
    job = stopped_job(world)
    fields, _ = quote(tab, job, steps="+2")
    assert "out of date" in tab.refusal(f"/jobs/{job.id}/resume", **fields | {"steps": "+2000"})

    fields, _ = quote(tab, job, steps="+2")
    for _ in range(2):
        tab.update(f"/jobs/{job.id}/resume", **fields)

    assert (job.status.steps_total, len(world.rest.bodies)) == (8, 2)


def test_a_job_that_stopped_early_is_not_offered_more_steps(world, tab):
    job = world.submit("endpoint")
    result = world.store.save("job1", 4, stop_reason="early_stop") | {"finished": True}
    world.queue.jobs["job1"] = {"status": "COMPLETED", "output": result}
    world.poll_after(3, job)

    heading = text_of(tab, job, "resume-heading")

    assert "memorise" in heading
    assert "data-end" not in heading


def test_a_paused_job_from_the_command_line_waits_for_a_click(world, tab):
    job = running_job(world)
    world.pod_returns("pod1", 4, "terminated")
    eventually(lambda: "data-paused" in text_of(tab, job, "resume-heading"))
    assert len(world.rest.bodies) == 1

    fields, parts = quote(tab, job, steps="50", cap="typed before it paused")
    assert "to step 6" in parts["resume-quote"]
    tab.update(f"/jobs/{job.id}/resume", **fields)

    eventually(lambda: len(world.rest.bodies) == 2)


def test_the_bar_reads_no_ended_job_twice_and_downloads_nothing(world, tab, monkeypatch):
    ended = stopped_job(world)
    running = world.submit("endpoint", name="other")
    assert f'href="/jobs/{running.id}"' in tab.fragments("/running")["running"]
    ids_read = []
    read = JobFolder.read
    monkeypatch.setattr(JobFolder, "read", lambda folder: ids_read.append(folder.path.name) or read(folder))

    assert tab.fragments(f"/running?without={running.id}")["running"] == ""
    assert ended.id not in ids_read

    ended.resume()
    assert f'href="/jobs/{ended.id}"' in tab.fragments("/running")["running"]
    assert list(Path("laptop/console/output").iterdir()) == []


def test_a_job_that_is_being_deleted_gets_no_watcher(world, tmp_path):
    job = running_job(world)
    watchers = JobWatchers(tmp_path / "output", world.client)
    watchers.of(job.id)

    with watchers.forgetting(job.id):
        eventually(lambda: not watching_threads())
        with pytest.raises(JobError, match="being deleted"):
            watchers.of(job.id)


def test_the_watchers_end_with_the_console(world):
    job = running_job(world)
    with serve(*set_up_home(), "127.0.0.1", 0) as url, Tab(url) as tab:
        tab.get(f"/jobs/{job.id}")
        (thread,) = watching_threads()

    eventually(lambda: not thread.is_alive())
    assert job.refresh().state == "running"


def watching_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("watch ")]
