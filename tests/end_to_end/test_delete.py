"""Deleting through the real client and worker. Every disk is searched for the marked photos, before and after."""

import shutil
from pathlib import Path

import pytest

from lorapod.client import Client, JobError
from lorapod.demo import MODEL
from tests.support import ROOT, eventually
from tests.support.marks import files_under, has_mark, marked_files, marked_photos
from tests.support.terminal import cli_json, run_cli

PHOTOS = [f"{number}.{kind}" for number in "01" for kind in ("png", "txt")]


@pytest.fixture
def marks(laptop, tmp_path, monkeypatch):
    """The marks of the laptop's photos. Every machine's temporary files are under the test's folder too."""
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    laptop.cloud.image_env["TMPDIR"] = str(tmp_path / "temp")
    return marked_photos(laptop.folder / "photos")


def found(laptop, marks):
    """Return the marked files on every disk and in the bucket, except the user's own."""
    on_disks = [name for name in marked_files(laptop.folder.parent, marks) if not name.startswith("laptop/photos/")]
    return on_disks + [f"store/{key}" for key, content in laptop.store.files().items() if has_mark(content, marks)]


def left_on_workers(laptop):
    names = [name for machine in laptop.cloud.machines for name in files_under(machine.disk / "workspace")]
    return [name for name in names if not name.endswith(".lock") and "/timings-" not in name]


def check_gone(laptop, marks):
    assert found(laptop, marks) == []
    assert laptop.store.files() == {}
    assert files_under(laptop.folder / "photos") == PHOTOS
    assert files_under(laptop.folder / "output") == []
    left = files_under(laptop.folder / "state")
    assert [name for name in left if not (name.endswith(".lock") or "/.last-number/" in name)] == []


def test_a_finished_job_is_gone_from_every_disk(laptop, marks):
    job = laptop.submit("endpoint")
    assert any(name.startswith("laptop/state/") for name in found(laptop, marks))
    assert job.wait().state == "finished"
    job.fetch()
    job.glimpse("elsewhere")
    job.fetch_saves(out="elsewhere")
    assert {"store/report.html", "laptop/output/n/report.html"} <= set(found(laptop, marks))
    assert left_on_workers(laptop) == []

    assert "Nothing was deleted" in run_cli("delete", "n", typed="n\n", code=2).stderr
    result = cli_json("delete", "n", "--yes")
    assert result["warnings"] == []
    check_gone(laptop, marks)
    assert files_under(Path("elsewhere")) == []
    assert len(laptop.endpoint.accepted) == 1
    assert job.delete()["deleted_files"] == Client().delete("n", endpoint="abc123")["deleted_files"] == 0


@pytest.mark.long
def test_a_queued_job_never_starts(laptop, marks):
    laptop.cloud.has_workers = False
    job = laptop.submit("endpoint")
    Client().delete("n")
    with pytest.raises(JobError, match="has been deleted"):
        job.advance()
    assert [each["status"] for each in laptop.endpoint.jobs.values()] == ["CANCELLED"]
    check_gone(laptop, marks)


@pytest.mark.long
def test_another_server_takes_a_queued_job_out_of_the_queue(laptop, marks):
    laptop.cloud.has_workers = False
    job = laptop.submit("endpoint")
    assert any(name.startswith("store/") for name in found(laptop, marks))
    Client("second").delete("n", endpoint="abc123")
    assert job.wait().state == "stopped"
    assert [each["status"] for each in laptop.endpoint.jobs.values()] == ["CANCELLED"]
    assert laptop.store.files() == {}


def test_the_first_releases_records_go(laptop):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / "client", laptop.folder / "state")
    record = laptop.folder / "state" / "jobs" / "1-here" / "job.json"
    text = record.read_text().replace("s3://b98f45fd30200/my loras", laptop.store.url)
    record.write_text(text.replace("/tmp/lorapod/test_history0/laptop", laptop.folder.as_posix()))
    assert Client().delete("here")["deleted_files"]
    assert [job.name for job in Client().jobs()] == ["queued", "rented", "waiting"]
    assert not record.parent.exists()


@pytest.mark.parametrize("name", ["", "..", "n/..", "_generated"])
def test_a_name_that_is_no_jobs_is_refused(laptop, name):
    with pytest.raises(JobError, match="name must be"):
        Client().delete(name, store=laptop.store.url)


@pytest.mark.long
@pytest.mark.parametrize("where", ["endpoint", "pod", "local"])
def test_a_running_job_is_stopped_first(laptop, marks, where):
    laptop.hold_at(3)
    job = laptop.submit(where)
    laptop.wait_for_checkpoint(2)
    assert found(laptop, marks)
    assert job.delete()["warnings"] == []
    if where == "pod":  # RunPod deletes a pod's disks with it.
        assert not laptop.cloud.machines[0].is_alive()
        shutil.rmtree(laptop.cloud.machines[0].disk)
    eventually(lambda: not left_on_workers(laptop))
    check_gone(laptop, marks)


@pytest.mark.long
def test_another_server_deletes_a_job_whose_first_server_keeps_no_photos(laptop, marks):
    job = laptop.submit("endpoint")
    shutil.rmtree("photos")
    assert found(laptop, marks)
    assert job.wait().state == "finished"
    assert [name for name in found(laptop, marks) if not name.startswith("store/")] == []
    job.resume(steps="+1")
    assert job.wait().state == "finished"
    job.fetch()
    with pytest.raises(JobError, match="no longer has the files"):
        job.resume(steps="+2")

    marked_photos(Path("photos"))
    assert laptop.submit("endpoint", steps=8).wait().result["resumed_from_step"] == 7
    assert Client("second").delete("n", endpoint="abc123")["deleted_files"]
    assert laptop.store.files() == {}


@pytest.mark.long
def test_a_paused_job_that_was_deleted_elsewhere_is_not_sent_again(laptop, marks):
    laptop.hold_at(3)
    job = laptop.submit("pod")
    laptop.wait_for_checkpoint(2)
    eventually(lambda: job.refresh().step)
    Client().services.rest.delete_pod(job.status.runpod_id)
    eventually(lambda: job.refresh().state == "paused")

    Client("second").delete("n", store=laptop.store.url)
    assert "has been deleted" in job.wait().detail
    assert len(laptop.cloud.machines) == 1
    assert [key for key in laptop.store.files() if not key.startswith("resume/attempt-")] == []


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["folder"], indirect=True)
def test_the_users_files_and_another_job_of_the_name_stay(laptop, marks, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    dataset = laptop.folder / "output" / "n"
    shutil.copytree("photos", dataset)
    first = laptop.submit("local", dataset_path=str(dataset))
    assert first.wait().state == "finished"
    files = files_under(dataset)
    refused = laptop.submit("local", seed=1)
    assert refused.wait().state == "failed"

    assert "another job" in refused.delete()["warnings"][0]
    assert files_under(dataset) == files
    first.delete()
    assert files_under(dataset) == PHOTOS


@pytest.mark.long
def test_with_the_real_trainer_and_generated_pictures(laptop, marks, tmp_path):
    laptop.cloud.image_env = {"LORAPOD_PARAM_MODEL_PATH": str(MODEL), "TMPDIR": str(tmp_path / "temp")}
    config = {"device": "cpu", "train": {"dtype": "fp32"}, "sample": {"sample_steps": 1, "width": 64, "height": 64}}
    job = laptop.submit("endpoint", steps=2, config=config)
    assert job.wait().state == "finished"
    job.fetch()
    assert left_on_workers(laptop) == []
    client = Client()
    for loras in ({"name": "n"}, {"loras": [{"name": "n", "strength": 0.5}]}):
        client.generate({"params": loras | {"prompts": ["a"], "sample_steps": 1}}, endpoint="abc123")
    assert [name for name in left_on_workers(laptop) if Path(name).name not in ("lock", "datasets.json")] == []
    assert "store/report.html" in found(laptop, marks)
    assert laptop.store.files("_generated")

    assert client.delete("n")["warnings"] == []
    check_gone(laptop, marks)
    assert laptop.store.files("_generated") == {}
