"""Several servers, each with a home of its own, act on one endpoint's job. Time is simulated."""

import json
from pathlib import Path

import pytest

from lorapod.client import JobError
from tests.client.worlds import fetch_finished, wait_for_state
from tests.support.cloud import LOSE_REPLY
from tests.support.media import photos
from tests.support.terminal import cli_json

SITE = {"endpoint": "abc123", "store": "hf://me/loras"}


def submit(world, server="first", webhook=None, **params):
    client = world.client(server)
    return client.submit(client.prepare(world.request(**params), endpoint="abc123", webhook=webhook))


def find(world, server="second"):
    return world.client(server).job("n", **SITE)


def paused_job(world, **params):
    job = submit(world, **params)
    world.endpoint_returns("job1", 2, "deadline")
    assert job.refresh().state == "paused"
    return job


def open_runs(world):
    return [job_id for job_id, job in world.queue.jobs.items() if job["status"] == "IN_QUEUE"]


def before_next_call(monkeypatch, owner, method, action):
    """Let another server act just before a call."""
    original = getattr(owner, method)

    def call(*arguments, **options):
        monkeypatch.setattr(owner, method, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, call)


def change_submission(world, change):
    (key,) = [key for key in world.store.files if "-run-" in key]
    submission = json.loads(world.store.files[key])
    change(submission)
    world.store.files[key] = json.dumps(submission).encode()


def test_an_empty_home_follows_a_queued_job_sends_it_again_and_fetches_it_after_runpod_forgot_it(world):
    first = submit(world, max_cost_usd=5)
    second = find(world)
    assert (second.status.state, second.status.runpod_id, second.status.max_cost_usd) == ("queued", "job1", 5)

    world.endpoint_returns("job1", 2, "deadline")
    wait_for_state(second, "paused")
    assert second.advance().runpod_id == "job2"
    assert first.advance().runpod_id == "job2"
    world.endpoint_returns("job2", 6, "completed")
    world.queue.jobs.clear()

    for job in (find(world, "third"), second, first):
        fetch_finished(job)
    assert len(world.queue.accepted) == 2


@pytest.mark.parametrize("state", ["queued", "paused", "finished"])
def test_sending_it_again_from_another_home_starts_no_run(world, state):
    submit(world)
    if state != "queued":
        world.endpoint_returns("job1", *{"paused": (2, "deadline"), "finished": (6, "completed")}[state])

    assert submit(world, "second").status.state == state
    assert len(world.queue.accepted) == 1


def test_a_different_request_under_the_name_of_a_queued_job_is_refused(world):
    submit(world)

    with pytest.raises(JobError, match="is in progress"):
        submit(world, "second", seed=7)
    assert len(world.queue.accepted) == 1


@pytest.mark.parametrize("start", [submit, paused_job])
def test_a_cancel_from_another_home_holds_after_runpod_forgot_it_until_someone_resumes(world, start):
    first = start(world)
    assert find(world).cancel().state == "stopped"
    assert not open_runs(world)
    world.queue.jobs.clear()

    assert first.wait(60).state == find(world, "third").wait(60).state == "stopped"
    assert len(world.queue.accepted) == 1
    assert find(world, "fourth").resume(steps=9).runpod_id == "job2"
    assert first.resume().runpod_id == "job2"
    world.endpoint_returns("job2", 4, "deadline")
    wait_for_state(first, "paused")
    first.advance()
    assert [body["input"]["params"]["steps"] for body in world.queue.accepted] == [6, 9, 9]


def test_a_failure_that_left_nothing_in_the_store_outlives_runpods_memory(world):
    first = submit(world)
    world.queue.jobs["job1"] = {
        "status": "FAILED",
        "error": "No such file.",
        "output": {"status": "error", "code": "dataset"},
    }
    first.wait(60)
    world.queue.jobs.clear()

    status = find(world).advance()
    assert (status.state, status.result["code"], status.detail) == ("failed", "dataset", "No such file.")
    assert len(world.queue.accepted) == 1


def test_a_resume_that_runpod_refuses_does_not_end_the_next_one(world, monkeypatch):
    first = submit(world)
    first.cancel()

    def refuse():
        raise JobError("runpod", "No balance.")

    before_next_call(monkeypatch, world.queue, "run", refuse)
    with pytest.raises(JobError, match="No balance"):
        first.resume()
    assert find(world).resume().state == first.resume().state == "queued"
    assert open_runs(world) == ["job2"]


def test_a_deleted_job_is_neither_sent_again_nor_written_again(world):
    first = paused_job(world)
    world.store.files.clear()

    assert first.wait(60).detail == "The job was deleted from its store."
    with pytest.raises(JobError, match="was deleted"):
        first.resume()
    assert (world.store.files, len(world.queue.accepted)) == ({}, 1)


def test_a_home_that_missed_a_deletion_finds_the_new_job_of_that_name(world):
    paused_job(world)
    world.store.files.clear()
    submit(world, "second")

    assert submit(world).status.runpod_id == "job2"
    assert len(world.queue.accepted) == 2


def test_a_run_that_is_sent_during_a_deletion_is_cancelled_and_leaves_nothing(world, monkeypatch):
    first = paused_job(world)
    before_next_call(monkeypatch, world.queue, "run", lambda: world.store.files.clear())

    assert first.advance().state == "stopped"
    assert (world.store.files, open_runs(world)) == ({}, [])


def test_a_run_that_is_sent_during_a_cancel_is_cancelled(world, monkeypatch):
    first = paused_job(world)
    before_next_call(monkeypatch, world.queue, "run", lambda: find(world).cancel())

    assert first.advance().state == "stopped"
    assert open_runs(world) == []


def test_a_server_waits_for_another_that_is_about_to_send_the_job(world, monkeypatch):
    first = paused_job(world)
    second = find(world)
    before = dict(world.store.files)
    with_turn = {}
    before_next_call(monkeypatch, world.queue, "run", lambda: with_turn.update(world.store.files))
    first.advance()
    after = dict(world.store.files)
    assert len(with_turn) == len(before) + 1

    world.store.files = with_turn  # The second server sees the first one's steps late.
    world.clock.call_later(1, lambda: setattr(world.store, "files", after))
    assert second.advance().runpod_id == "job2"
    assert len(world.queue.accepted) == 2


@pytest.mark.parametrize("is_first_run", [True, False])
def test_of_two_runs_that_are_sent_at_once_one_is_cancelled_and_both_servers_follow_the_other(
    world, monkeypatch, is_first_run
):
    if is_first_run:
        before_next_call(monkeypatch, world.queue, "run", lambda: submit(world, "second"))
        first = submit(world)
    else:
        first = paused_job(world)
        before_next_call(monkeypatch, world.queue, "run", lambda: find(world).advance())
        first.advance()

    (winner,) = open_runs(world)
    second = world.client("second").job("n")
    assert world.poll_after(3, first).runpod_id == second.advance().runpod_id == winner
    world.endpoint_returns(winner, 6, "completed")
    fetch_finished(first)
    fetch_finished(second)


def test_the_cap_holds_when_each_run_is_sent_by_a_new_server(world):
    submit(world, max_cost_usd=5, max_seconds=1200)
    for number in range(1, 9):
        if not open_runs(world):
            break
        timeout = world.queue.accepted[-1]["policy"]["executionTimeout"]
        world.store.save(f"job{number}", number)
        world.queue.jobs[f"job{number}"] = {"status": "TIMED_OUT", "executionTime": timeout}
        status = world.client(f"server{number}").handle_webhook({"id": f"job{number}"}, name="n", **SITE)

    paid_seconds = sum(body["policy"]["executionTimeout"] for body in world.queue.accepted) / 1000
    assert status.result["stop_reason"] == "cost_cap"
    assert 4.5 < paid_seconds * 4.39 / 3600 <= 5


def test_a_run_whose_reply_was_lost_is_not_sent_again_by_another_server(world):
    world.queue.run_faults = [LOSE_REPLY]
    submit(world)
    second = find(world)
    assert world.poll_after(600, second).state == "queued"
    world.endpoint_returns("job1", 6, "completed")

    fetch_finished(second)
    assert len(world.queue.accepted) == 1


def test_an_inline_dataset_is_sent_again_from_the_store_and_leaves_it_with_the_fetch(world):
    paused_job(world, dataset_path=str(photos(Path("photos"))), trigger_word="ohwx")
    second = find(world)
    second.advance()
    sent_first, sent_second = (body["input"]["params"]["dataset_files"] for body in world.queue.accepted)
    assert sent_first == sent_second
    photo = max(sent_first.values(), key=len).encode()
    assert not [path for path in Path("second").rglob("*.json") if photo in path.read_bytes()]

    world.endpoint_returns("job2", 6, "completed")
    fetch_finished(second)
    assert not [key for key, content in world.store.files.items() if photo in content]
    with pytest.raises(JobError, match="no longer has the files"):
        second.resume(steps=9)
    assert second.status.state == "finished"
    assert world.client("first").job("n", **SITE).resume(steps=9).runpod_id == "job3"


def test_a_store_that_may_be_public_gets_no_link_and_no_webhook(world):
    secrets = {"dataset_path": "https://example.invalid/a.zip?sig=secret", "webhook": "https://example.invalid/secret"}
    first = paused_job(world, allow_public_store=True, **secrets)
    assert not [content for content in world.store.files.values() if b"secret" in content]

    assert "only its sender can resume it" in find(world).wait(60).detail
    assert first.advance().runpod_id == find(world).status.runpod_id == "job2"


def test_keys_that_may_only_read_still_run_the_job(world, monkeypatch):
    def refuse(*arguments, **options):
        raise JobError("store", "Access denied.")

    monkeypatch.setattr(world.store, "put", refuse)
    offer = world.prepare("endpoint")
    job = world.client().submit(offer)
    world.endpoint_returns("job1", 2, "deadline")
    world.clock.call_later(30, lambda: world.endpoint_returns("job2", 6, "completed"))

    fetch_finished(job)
    assert "could not be recorded in its store" in offer.warnings[-1]


def test_a_record_cannot_change_the_name_or_the_store_that_a_run_is_sent_with(world):
    paused_job(world)
    change_submission(world, lambda stored: stored["params"].update(name="other", store="hf://other/repo"))
    find(world).advance()

    params = world.queue.accepted[1]["input"]["params"]
    assert (params["name"], params["store"]) == ("n", "hf://me/loras")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(endpoint="other"), "was sent to the endpoint"),
        (lambda stored: stored.update(webhook="file:///hook"), "webhook must be"),
        (lambda stored: stored.update(max_cost_usd=float("nan")), "is damaged"),
        (lambda stored: stored["runs"][0].update(id="../run"), "is damaged"),
        (lambda stored: stored["runs"][0].update(token="../x"), "is damaged"),
        (lambda stored: stored["runs"][0].update(id="theirs"), "another job's run"),
    ],
)
def test_a_record_that_points_elsewhere_is_refused(world, change, message):
    submit(world)
    world.queue.jobs["theirs"] = {"status": "IN_PROGRESS", "output": {"job_name": "other", "phase": "training"}}
    change_submission(world, change)

    with pytest.raises(JobError, match=message):
        find(world)


def test_a_raw_requests_job_is_found_cancelled_and_fetched_but_not_sent_again(world):
    with pytest.raises(JobError, match="has no job named n"):
        find(world)
    world.queue.jobs["raw"] = {"status": "IN_PROGRESS"}
    world.store.save("raw", 2)
    with pytest.raises(JobError, match="is in progress"):
        submit(world)

    job = find(world)
    assert job.status.state == "running"
    job.cancel()
    assert world.queue.jobs["raw"]["status"] == "CANCELLED"
    assert job.wait(60).state == "stopped"
    assert job.fetch()["steps_done"] == 2

    world.store.save("again", 6, stop_reason="completed")
    fetch_finished(find(world))
    assert world.queue.accepted == []


def test_the_commands_take_an_endpoint_and_a_store(world, monkeypatch):
    def run(home, *words, **options):
        monkeypatch.setenv("LORAPOD_HOME", str(Path(home).absolute()))
        return cli_json(*words, "n", "--endpoint", "abc123", "--store", "hf://me/loras", **options)

    paused_job(world)
    assert run("a", "cancel")["state"] == "stopped"
    assert [save["step"] for save in run("b", "saves")["saves"]] == [2]
    assert run("c", "pull", code=3)["steps_done"] == 2
    assert run("d", "resume", "--yes", "--detach")["runpod_id"] == "job2"
    world.endpoint_returns("job2", 6, "completed")
    assert run("e", "watch")["finished"]
    assert "--endpoint" in cli_json("watch", "n", "--store", "hf://me/loras", code=2)["error"]


def signed(signature):
    return [f"https://example.invalid/{name}.jpg?X-Amz-Signature={signature}" for name in "ab"]


@pytest.mark.parametrize("server", ["first", "second"])
def test_a_paused_job_goes_on_with_the_links_that_were_signed_last(world, server):
    paused_job(world, dataset_path=signed("old"), trigger_word="ohwx", metadata={"customer": "007"})
    job = submit(world, server, dataset_path=signed("new"), trigger_word="ohwx")

    assert job.advance().runpod_id == "job2"
    assert world.queue.accepted[1]["input"]["params"]["dataset_path"] == signed("new")
    status = find(world, "third").status
    assert (status.state, status.metadata) == ("queued", {"customer": "007"})


def test_the_first_server_takes_over_the_links_and_metadata_of_a_later_submit(world):
    submit(world, dataset_path=signed("old"), trigger_word="ohwx", metadata={"order": 1}).cancel()
    submit(world, "second", dataset_path=signed("new"), trigger_word="ohwx", metadata={"order": 2})
    world.endpoint_returns("job2", 2, "deadline")

    assert world.client("first").handle_webhook({"id": "job2"}, name="n", **SITE).metadata == {"order": 2}
    params = world.queue.accepted[2]["input"]["params"]
    assert (params["dataset_path"], params["metadata"]) == (signed("new"), {"order": 2})


def test_the_guard_of_a_job_that_finishes_never_opens_the_store(world, monkeypatch):
    job = submit(world)
    world.endpoint_returns("job1", 6, "completed")
    monkeypatch.delattr(world, "store")

    world.run_guard()
    assert job.status.state == "finished"
