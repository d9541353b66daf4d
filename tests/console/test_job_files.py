"""Which files the console serves for a job, and what its page shows of them. The jobs run the quick trainer."""

from pathlib import Path
from urllib.parse import urljoin

import httpx2
import pytest
from playwright.sync_api import expect

from lorapod.client import Client
from lorapod.console.home import set_up_home
from lorapod.console.job_copy import file_url
from lorapod.console.server import serve
from tests.support import eventually
from tests.support.console import Tab, check_layout, download, press
from tests.support.laptop import steps_in
from tests.support.pages import parsed, section
from tests.support.scores import PEAK_AT_2, score_in_quick_trainer

pytestmark = pytest.mark.parametrize("laptop", ["folder"], indirect=True)


def finished_job(laptop, **params):
    job = laptop.submit("local", **params)
    assert job.wait(300).state == "finished"
    return job


def folder_of(laptop, job):
    return laptop.folder / "state/console/output" / job.id / job.name


@pytest.mark.browser
def test_the_scores_are_shown_while_a_job_runs_and_its_recommended_save_is_offered(laptop, url, page, monkeypatch):
    score_in_quick_trainer(monkeypatch, PEAK_AT_2)
    laptop.hold_at(4)
    job = laptop.submit("local", sample_every=2, sample_prompts=["a <b>cat</b>", "a dog on a beach"])
    page.goto(f"{url}/jobs/{job.id}")

    expect(page.locator("#job-notices")).to_contain_text("save of step 2")
    for text in ("Likeness", "Copying", "Drift", "Recommended: step 2"):
        expect(page.locator("#job-charts")).to_contain_text(text)
    expect(page.locator("#job-previews")).to_contain_text("a <b>cat</b>")
    check_layout(page, "scores")

    laptop.let_go()
    assert download(page, "Download the LoRA of step 2").name == "n_000000002.safetensors"
    assert steps_in(download(page, "LoRA from the last step")) == 6
    captions = page.locator(".preview-cells").first.locator("figcaption")
    expect(captions).to_have_text(["before", "step 2, recommended", "step 6"])
    expect(page.get_by_role("button", name="Train further")).to_be_disabled()
    check_layout(page, "finished")
    with page.expect_popup() as popup:
        press(page, "Report")
    assert steps_in(download(popup.value, "n_000000002.safetensors")) == 2

    page.get_by_label("Total steps").fill("+2")
    expect(page.locator("#resume-quote")).to_contain_text("from step 6 to step 8")


def test_it_serves_its_jobs_files_and_no_others_and_only_under_its_own_name(laptop, tab):
    job = finished_job(laptop)
    report = tab.get(file_url(job.id, "report.html"))
    assert report.headers["Content-Security-Policy"] == "sandbox allow-downloads"
    assert report.headers["Cache-Control"] == "no-store"
    preview = tab.get(file_url(job.id, job.status.result["samples"][0]["file"]))
    assert "immutable" in preview.headers["Cache-Control"]

    folder = folder_of(laptop, job)
    secret = folder.parent / "secret.txt"
    secret.write_text("text")
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(folder.parent)
    others = ["link", "up/secret.txt", "%2E%2E/secret.txt", "..%2Fsecret.txt", secret, "a%00", "samples", "x" * 500]
    assert {tab.get(f"/jobs/{job.id}/files/{path}").status_code for path in others} == {404}
    assert "<b>x" not in tab.get(file_url(job.id, "<b>x")).text.replace("<b>&lt;b&gt;x", "")
    assert tab.get(file_url("n", "report.html")).is_error
    for header in ({"Host": "another.example"}, {"Origin": "http://another.example"}):
        assert tab.get(report.url, headers=header).status_code == 403


def test_two_jobs_of_one_name_never_show_each_others_files(laptop, tab):
    first = finished_job(laptop, steps=2)
    first.fetch()
    second = finished_job(laptop, steps=4, store=str(laptop.folder / "another-store"))
    second.fetch()  # Both have the same usual output folder.

    for job, steps in ((first, 2), (second, 4), (first, 2)):
        Path("lora").write_bytes(tab.get(file_url(job.id, "n.safetensors")).content)
        assert steps_in("lora") == steps


def test_what_the_command_line_has_fetched_needs_no_store(laptop, tab):
    job = finished_job(laptop)
    job.fetch()
    Path(job.status.store).rename("unplugged")

    def links():
        buttons = tab.fragments(f"/jobs/{job.id}/state")["job-buttons"]
        return [link.get("href") for link in parsed(buttons).iter("a") if "/files/" in link.get("href")]

    assert [tab.get(link).status_code for link in eventually(links)] == [200, 200]


def test_a_reports_link_downloads_its_save_but_only_after_the_login(laptop, monkeypatch):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    laptop.hold_at(3)
    laptop.train_here()
    client = Client()
    job = client.submit(client.prepare(laptop.request(sample_every=2), out=laptop.folder / "state/console/output"))
    report = folder_of(laptop, job) / "report.html"

    with serve(*set_up_home(), "127.0.0.1", 0) as url, Tab(url) as visitor:
        laptop.let_go()
        eventually(report.with_name("result.json").exists)  # The console has followed it, with no page open.
        href = section(report.read_bytes(), "previews").find(".//a").get("href")
        link = urljoin(url + file_url(job.id, "report.html"), href)

        assert (httpx2.get(link).status_code, report.with_name(href).exists()) == (401, False)
        visitor.update("/login", password="a long password")
        assert visitor.get(link).content == laptop.store.read("n_000000002.safetensors")
        assert "steps: 2, 4, 6" in visitor.get(link.replace("000000002", "000000003")).text
