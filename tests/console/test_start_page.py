"""The Start page: what it shows, and that no job is paid for twice or by surprise."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lorapod.client import Client
from lorapod.console import server, shown_offers
from lorapod.console.demo import is_demo
from lorapod.console.home import set_up_home
from tests.support import eventually
from tests.support.cloud import KEY
from tests.support.console import Tab, check_layout, press
from tests.support.media import photo

ON_ENDPOINT = {"where": "endpoint", "endpoint": "abc123"}
ON_POD = {"where": "pod", "pod": "H100"}
HERE = {"where": "local"}
OTHER_PARAMS = "model_path: me/my-flux\nsave_every: 2\nconfig: {device: cpu}"


@pytest.fixture
def states(laptop, states):
    laptop.train_here()
    return states


def choose(states, tab_id="tab-1", **fields):
    """Give a tab a small job with these settings, as the Data and Settings pages would."""
    state = states[-1]
    if state.dataset.is_empty():
        add_photo(state, 0)
    usual = {"trigger_word": "ohwx", "steps": "6", "resolution": "64", "more": OTHER_PARAMS}
    with state.drafts.editing(tab_id) as draft:
        for name, value in ({"model": "flux_dev"} | usual | fields).items():
            setattr(draft.form, name, value)


def add_photo(state, number):
    path = photo(Path(f"mine/{number}.jpg"), (128, 128), number)
    with path.open("rb") as file:
        state.dataset.add_files([(path.name, file)])


def checklist(tab, address="/checks/start"):
    return tab.fragments(address)["checklist"]


def token_in(html):
    found = re.search(r'name="token" value="([^"]+)"', html)
    assert found, html
    return found[1]


def press_start(tab, token):
    return tab.update("/start/job/start", token=token)


def start(tab):
    address = press_start(tab, token_in(checklist(tab)))["redirect"]
    return Client().job(address.removeprefix("/jobs/"))


def assert_renewed(update):
    assert update["redirect"] is None
    assert "Nothing was started" in update["fragments"]["start-message"]
    assert "data-load" in update["fragments"]["checklist"]


@pytest.mark.browser
def test_one_pod_is_rented_however_often_start_is_pressed(laptop, states, url, page, monkeypatch):
    laptop.hold_at(3)
    monkeypatch.delenv("RUNPOD_API_KEY")
    page.goto(f"{url}/start")
    expect(page.get_by_role("link", name="Go to Data")).to_be_visible()
    tab_id = page.evaluate("import('/static/console.js').then(module => module.tabId)")
    choose(states, tab_id, name="anna", **ON_POD)
    press(page, "Check again")
    page.get_by_label("RunPod key").fill(KEY)
    expect(page.locator("#start")).to_have_count(0)
    check_layout(page, "start-not-ready")
    press(page, "Check and save")
    expect(page.locator(".quote-figures")).to_contain_text("$")
    assert KEY not in page.content()
    check_layout(page, "start-quote")

    choose(states, tab_id, name="anna", steps="8", **ON_POD)
    page.locator("#start").click()
    expect(page.locator("#start-message")).to_contain_text("Nothing was started")
    expect(page.locator("dt:text('Steps') + dd")).to_have_text("8")
    assert Client().jobs() == []
    page.locator("#start").dblclick()
    expect(page).to_have_url(f"{url}/jobs/1-anna")

    page.go_back()
    expect(page.get_by_role("link", name="Go to the running job")).to_have_attribute("href", "/jobs/1-anna")
    check_layout(page, "start-running")
    choose(states, tab_id, name="anna", steps="10", **ON_POD)
    page.reload()
    expect(page.get_by_role("link", name="your job anna")).to_have_attribute("href", "/jobs/1-anna")
    expect(page.get_by_label("Name")).to_have_value("anna-2")
    check_layout(page, "start-taken-name")
    press(page, "Use this name")
    expect(page.locator("#checklist")).to_contain_text("anna is also running, and billing")
    check_layout(page, "start-second-job")
    assert len(laptop.cloud.pods) == 1

    choose(states, tab_id, name="anna", steps="8", **ON_POD)
    page.reload()
    expect(page.get_by_text("This job is already running")).to_be_visible()
    laptop.let_go()
    expect(page.get_by_role("link", name="See the result")).to_be_visible()
    check_layout(page, "start-finished")


@pytest.mark.browser
def test_the_demo_is_quoted_with_no_keys_and_leaves_the_users_job_alone(url, page):
    page.goto(url)
    press(page, "Try the free demo")
    expect(page.locator(".quote-figures")).to_contain_text("Free")
    expect(page.locator("#start")).to_have_text("Start the demo")
    check_layout(page, "demo")
    press(page, "Start")
    expect(page.get_by_role("link", name="Go to Data")).to_be_visible()


@pytest.mark.parametrize("name", ["anna", ""])
def test_a_running_job_is_found_under_any_name_or_cap_and_after_a_restart(laptop, states, name):
    laptop.hold_at(3)
    with server.serve(*set_up_home(), "127.0.0.1", 0) as url, Tab(url) as tab, Tab(url, "tab-2") as other_tab:
        choose(states, name=name, **ON_ENDPOINT)
        choose(states, "tab-2", name="bella", **ON_ENDPOINT)
        tabs = [tab, other_tab]
        tokens = [token_in(checklist(each)) for each in tabs]
        with ThreadPoolExecutor() as pool:
            (address,) = {update["redirect"] for update in pool.map(press_start, tabs * 2, tokens * 2)}

    with server.serve(*set_up_home(), "127.0.0.1", 0) as url, Tab(url) as tab:
        for changes in ({"name": name}, {"name": ""}, {"name": "carla"}, {"max_cost_usd": "9"}):
            choose(states, **changes, **ON_ENDPOINT)
            assert f'href="{address}">Go to the running job' in checklist(tab)
            assert press_start(tab, tokens[0])["redirect"] == address
    assert len(laptop.endpoint.accepted) == 1


def test_a_missing_gpu_is_one_line_of_the_checklist(laptop, states, tab):
    choose(states, more="", **HERE)
    html = checklist(tab)
    assert (html.count("<b>GPU</b>"), "This computer has no GPU" in html, "model_path" in html) == (1, True, False)


def test_a_quote_that_is_no_longer_true_starts_nothing(laptop, states, tab, monkeypatch):
    choose(states, **ON_ENDPOINT)
    assert_renewed(press_start(tab, "from before a restart"))
    token = token_in(checklist(tab))
    add_photo(states[-1], 1)
    assert_renewed(press_start(tab, token))
    token = token_in(checklist(tab))
    monkeypatch.setattr(shown_offers, "MAX_AGE_SECONDS", -1)
    assert_renewed(press_start(tab, token))
    assert Client().jobs() == []


def test_a_second_job_starts_only_after_the_page_has_named_the_first(laptop, states, tab):
    laptop.hold_at(3)
    choose(states, **ON_ENDPOINT)
    token = token_in(checklist(tab))
    laptop.submit("endpoint")
    assert_renewed(press_start(tab, token))
    assert "You will pay for both" in checklist(tab)
    start(tab)
    assert len(laptop.endpoint.accepted) == 2


def test_a_stopped_job_leads_to_its_resume_and_keeps_its_name(laptop, states, tab):
    laptop.hold_at(3)
    laptop.train_here()
    choose(states, name="anna", **HERE)
    job = start(tab)
    eventually(lambda: job.refresh().step >= 2)
    job.cancel()
    job.wait(60)
    assert f'href="/jobs/{job.id}">Go to Resume' in checklist(tab)
    assert "which has stopped" in checklist(tab, "/checks/start?again=true")
    choose(states, name="ANNA", steps="9", **HERE)
    assert 'value="ANNA-2"' in checklist(tab)
    assert tab.refusal("/start/name", name="no/slash")


def test_a_job_that_failed_before_its_first_save_can_be_started_again(laptop, states, tab):
    laptop.does("raise RuntimeError")
    laptop.train_here()
    choose(states, name="anna", **HERE)
    assert start(tab).wait(60).state == "failed"
    assert token_in(checklist(tab))


def show_forced_weights(laptop):
    """Let a client see which weights the endpoint trains, so that it can prove a stored job to be the same."""
    laptop.endpoint.settings["env"]["LORAPOD_PARAM_MODEL_PATH"] = laptop.cloud.image_env["LORAPOD_PARAM_MODEL_PATH"]


def test_a_name_that_only_the_store_knows(laptop, states, tab):
    show_forced_weights(laptop)
    choose(states, name="anna", **ON_ENDPOINT)
    job = start(tab)
    job.wait(60)
    states[-1].watchers.of(job.id).wait_for_files()
    shutil.rmtree(laptop.folder / "state" / "jobs")

    for place in (ON_ENDPOINT, HERE):
        choose(states, name="anna", trigger_word="other", **place)
        assert "a job in your store" in checklist(tab)
    choose(states, name="anna", **ON_ENDPOINT)
    assert "Get the finished LoRA" in checklist(tab)
    assert start(tab).status.state == "finished"
    assert len(laptop.endpoint.accepted) == 1


def test_a_job_that_stopped_on_another_computer_resumes_from_the_store(laptop, states, tab):
    show_forced_weights(laptop)
    laptop.hold_at(3)
    choose(states, name="anna", **ON_ENDPOINT)
    job = start(tab)
    eventually(lambda: job.refresh().step >= 2)
    job.cancel()
    job.wait(60)
    states[-1].watchers.of(job.id).wait_for_files()
    shutil.rmtree(laptop.folder / "state" / "jobs")
    assert "It resumes from there" in checklist(tab)


def test_a_reload_during_the_upload_says_that_the_job_is_being_started(laptop, states, tab, monkeypatch):
    is_uploading = threading.Event()
    may_go_on = threading.Event()
    monkeypatch.setattr("lorapod.client.client.prepare_worker", lambda *_: is_uploading.set() or may_go_on.wait(60))
    choose(states, **HERE)
    with ThreadPoolExecutor() as pool:
        pool.submit(start, tab)
        assert is_uploading.wait(30)
        html = checklist(tab)
        may_go_on.set()
    assert "This job is being started" in html


def test_the_demo_runs_once_at_a_time_and_can_be_repeated(laptop, states, tab):
    def start_demo():
        token = token_in(checklist(tab, "/checks/demo?again=true"))
        return tab.update("/start/job/demo", token=token)["redirect"]

    laptop.hold_at(3)
    laptop.train_here()
    first = start_demo()
    assert "Go to the running job" in checklist(tab, "/checks/demo?again=true")
    (job,) = Client().jobs()
    job.cancel()
    job.wait(60)
    assert start_demo() != first
    assert [is_demo(job) for job in [*Client().jobs(), laptop.submit("local")]] == [True, True, False]
    assert states[-1].dataset.is_empty()
