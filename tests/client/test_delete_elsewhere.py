"""One server deletes a job that others know, or whose name has been used again. Time is simulated."""

import shutil
from pathlib import Path

import pytest

from lorapod.client import JobError
from tests.client.test_takeover import SITE, before_next_call, change_submission, find, open_runs, paused_job, submit
from tests.client.test_webhooks import HOOK, delivery, handle
from tests.client.worlds import fetch_finished
from tests.support.marks import marked_files, marked_photos


def delete(world, server="second"):
    return world.client(server).delete("n", **SITE)


def bring_to(world, state):
    if state == "running":
        world.queue.jobs["job1"] = {"status": "IN_PROGRESS"}
        world.store.save("job1", 2)
    elif state != "queued":
        world.endpoint_returns("job1", *{"paused": (2, "deadline"), "finished": (6, "completed")}[state])


@pytest.mark.parametrize("state", ["queued", "running", "paused", "finished"])
def test_neither_a_late_delivery_nor_the_sender_brings_a_deleted_job_back(world, state):
    first = submit(world, webhook=HOOK)
    bring_to(world, state)
    world.queue.jobs["job1"].get("output", {})["job_name"] = "n"
    delete(world)

    for server in ("first", "second", "third"):
        with pytest.raises(JobError) as raised:
            handle(world, delivery(world, 1), server)
        assert raised.value.reason == "no_such_job"
    assert world.client("second").jobs() == world.client("third").jobs() == []
    assert first.wait(60).has_ended
    assert (world.store.files, open_runs(world), len(world.queue.accepted)) == ({}, [], 1)

    again = submit(world)
    world.endpoint_returns("job2", 6, "completed")
    fetch_finished(again)


@pytest.mark.parametrize("params", [{}, {"seed": 7}], ids=["equal", "different"])
@pytest.mark.parametrize("has_saved", [False, True])
def test_deleting_a_job_that_is_gone_spares_the_next_job_of_its_name(world, params, has_saved):
    first = paused_job(world)
    delete(world)
    again = submit(world, "second", **params)
    if has_saved:
        world.store.save("job2", 2)
    files = dict(world.store.files)

    assert "belongs to another job" in first.delete()["warnings"][0]
    assert (world.store.files, open_runs(world)) == (files, ["job2"])
    world.endpoint_returns("job2", 6, "completed")
    fetch_finished(again)


def test_a_job_that_has_lost_its_name_takes_only_its_own_records_and_photos_with_it(world):
    marked_photos(Path("photos"))
    first = submit(world, dataset_path="photos")
    first.cancel()
    before = set(world.store.files)
    submit(world, "second")
    theirs = set(world.store.files) - before

    first.delete()
    assert len(before) == 3
    assert (set(world.store.files), open_runs(world)) == (theirs, ["job2"])


def test_the_sender_also_stops_the_longer_run_that_another_server_has_queued(world):
    first = submit(world)
    world.endpoint_returns("job1", 6, "completed")
    first.wait(60)
    submit(world, "second", steps=9)

    first.delete()
    assert (world.store.files, open_runs(world)) == ({}, [])


def test_a_deleted_jobs_object_and_id_never_mean_a_later_job(world):
    first = submit(world)
    first.delete()
    again = submit(world)

    assert again.id != first.id
    assert first.delete()["deleted_files"] == world.client("first").delete(first.id)["deleted_files"] == 0
    assert open_runs(world) == ["job2"]


def test_a_job_in_another_endpoints_queue_is_not_deleted_from_under_it(world):
    submit(world)
    change_submission(world, lambda stored: stored.update(endpoint="other"))

    with pytest.raises(JobError, match="was sent to the endpoint"):
        delete(world)
    assert world.store.files


def test_a_cancel_that_is_recorded_during_a_deletion_leaves_nothing(world, monkeypatch):
    first = paused_job(world)
    before_next_call(monkeypatch, world.store, "put", lambda: delete(world))

    first.cancel()
    assert world.store.files == {}


@pytest.mark.parametrize("state", ["paused", "finished", "deleted"])
@pytest.mark.parametrize("learns_from", ["guard", "webhook"])
def test_a_sender_that_follows_no_job_keeps_no_photos_once_its_run_has_ended(world, state, learns_from):
    marks = marked_photos(Path("photos"))
    first = submit(world, webhook=HOOK, dataset_path="photos")
    shutil.rmtree("photos")
    assert marked_files(Path("first"), marks)
    if state == "deleted":
        delete(world)
    else:
        bring_to(world, state)

    if learns_from == "guard":
        world.run_guard()
    elif state == "deleted":
        with pytest.raises(JobError, match="was deleted"):
            handle(world, delivery(world, 1), "first")
    else:
        handle(world, delivery(world, 1), "first")
    assert marked_files(Path("first"), marks) == []
    if state == "paused":
        first.advance()
        earlier, later = (body["input"]["params"]["dataset_files"] for body in world.queue.accepted)
        assert earlier == later


def test_a_sender_keeps_the_photos_of_a_paused_job_whose_store_lacks_them(world):
    marks = marked_photos(Path("photos"))
    submit(world, dataset_path="photos", allow_public_store=True)
    shutil.rmtree("photos")
    bring_to(world, "paused")

    world.run_guard()
    assert marked_files(Path("first"), marks)
    assert find(world).status.has_ended


@pytest.mark.parametrize("param", ["dataset_path", "datasets"])
def test_the_consoles_copy_of_the_photos_goes_with_the_last_job_that_has_it(world, param):
    pictures = Path("first/console/datasets/0123/pictures").absolute()
    marked_photos(pictures)
    dataset = {"dataset_path": None, "datasets": [{"path": str(pictures)}]}
    if param == "dataset_path":
        dataset = {"dataset_path": str(pictures)}
    jobs = []
    for name in ("a", "b"):
        jobs.append(submit(world, name=name, **dataset))
        world.store.files.clear()  # The world's store has one folder for all names.

    jobs[0].delete()
    assert (pictures / "0.png").exists()
    jobs[1].delete()
    assert not pictures.parent.exists()
