import asyncio
import json
import urllib.request
from pathlib import Path

import pytest

import rp_handler
from lorapod.formats import events
from lorapod.worker.dispatch import Worker
from lorapod.worker.train.progress import JobProgress
from tests.support.contract import conforming
from tests.support.intake import clean_files
from tests.support.link_site import Site
from tests.support.metadata import MARK, METADATA


def test_metadata_is_returned_and_recorded_but_is_no_part_of_the_job(jobs, folder):
    updates = []

    result = jobs(folder, job={"updates": updates}, metadata=METADATA)

    assert result["finished"]
    assert all(reply["metadata"] == METADATA for reply in [result, *updates])
    assert (updates[0]["fraction"], updates[-1]["fraction"]) == (0, 0.99)
    (attempt,) = jobs.attempts(folder)
    assert attempt["progress"]["metadata"] == json.loads(folder.read("result.json"))["metadata"] == METADATA
    assert "report.html" in folder.versions()
    holders = {key for key in folder.versions() if MARK.encode() in folder.read(key)}
    assert holders == {"result.json", f"resume/attempt-{attempt['id']}.json"}
    assert [path for path in jobs.disk.rglob("*") if path.is_file() and MARK.encode() in path.read_bytes()] == []

    other = jobs(folder, metadata={"order": 2})
    assert (other["replayed"], other["metadata"]) == (True, {"order": 2})
    assert "metadata" not in jobs(folder)


@pytest.mark.parametrize("kind", ["s3", pytest.param("folder", marks=pytest.mark.long)])
def test_progress_has_the_newest_previews_that_are_in_the_store(jobs, make_store, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("LORAPOD_UPLOAD_SECONDS", "0")
    store = make_store(kind)
    request = jobs.request(store, does=jobs.held_at(3, tmp_path / "go"), sample_every=2)
    updates = []

    async def run():
        job = asyncio.create_task(Worker(rp_handler.ACTIONS).handle({"id": "job", "input": request}, updates.append))
        try:
            await jobs.until(lambda: updates and [each["step"] for each in updates[-1]["previews"]] == [2])
            (preview,) = updates[-1]["previews"]
            stored = await asyncio.to_thread(store.read, preview["file"])
        finally:
            (tmp_path / "go").touch()
        return preview, stored, await job

    preview, stored, result = asyncio.run(run())

    conforming(request, result, updates)
    if kind == "s3":
        with urllib.request.urlopen(preview["url"]) as reply:
            assert reply.read() == stored
        assert "url" not in jobs.attempts(store)[0]["progress"]["previews"][0]
    else:
        assert ("url" in preview, Path(preview["path"]).read_bytes()) == (False, stored)


@pytest.mark.long
def test_a_job_on_links_resumes_and_is_replayed_under_new_signatures(jobs, folder, monkeypatch):
    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    files = {f"{number}{name[-4:]}": content for number, (name, content) in enumerate(clean_files().items())}
    with Site() as site:
        failure = jobs.unfinished(folder, dataset_path=site.links(files, "first-s3cr3t"), metadata=METADATA)
        resumed = jobs(folder, dataset_path=site.links(files, "second-s3cr3t"))
        replayed = jobs(folder, dataset_path=site.links(dict.fromkeys(files), "third-s3cr3t"))

    assert failure["metadata"] == METADATA
    assert (resumed["finished"], resumed["resumed_from_step"], replayed["replayed"]) == (True, 4, True)
    assert [key for key in folder.versions() if b"s3cr3t" in folder.read(key)] == []


def test_the_fraction_survives_a_restart_and_stays_low_for_a_job_that_stops_early():
    updates = []
    progress = JobProgress("n", updates.append, 0, steps_total=100)

    for phase in ("store", "weights", "dataset", "loading", "training"):
        progress.start_phase(phase)
    progress.add(events.Step(step=50, loss=1, seconds_per_step=1))
    progress.start_phase("starting")
    progress.add(events.Step(step=26, loss=1, seconds_per_step=1))
    progress.start_phase("uploading")

    assert [round(update["fraction"], 2) for update in updates] == [0, 0.03, 0.03, 0.08, 0.1, 0.54, 0.54, 0.54, 0.54]
