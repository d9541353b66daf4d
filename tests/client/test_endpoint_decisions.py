"""When the client submits an endpoint's job again, and when it gives up. Time is simulated."""

import pytest

from lorapod.client import JobError
from lorapod.client.job_folders import JobFolder
from lorapod.process.supervisor import GRACE_SECONDS
from tests.client.worlds import fetch_finished, wait_for_state
from tests.support.cloud import LOSE_REPLY, LOSE_REQUEST


def test_with_no_capacity_it_waits_says_so_and_can_be_cancelled(world):
    job = world.submit("endpoint")

    assert job.advance().detail == "Waiting for a worker."
    assert "no worker for the job yet" in world.poll_after(61, job).detail
    with pytest.raises(TimeoutError):
        job.wait_until_ready(0)
    job.cancel()

    assert job.wait(60).state == "stopped"
    assert [queued["status"] for queued in world.queue.jobs.values()] == ["CANCELLED"]


def test_a_job_that_never_gets_anywhere_is_not_sent_for_ever(world):
    job = world.submit("endpoint")
    for _ in job.follow():
        world.queue.jobs.clear()

    assert job.status.state == "failed"
    assert len(world.queue.accepted) == 3
    assert "3 attempts in a row ended without saving a new step" in job.status.detail


def test_a_new_step_resets_the_count_of_attempts(world):
    job = world.submit("endpoint")
    for number, step in enumerate([0, 0, 1, 1, 1], 1):
        world.endpoint_returns(f"job{number}", step, "deadline")
        wait_for_state(job, "paused")
        assert job.advance().state == "queued"
    world.endpoint_returns("job6", 1, "deadline")

    assert "Raise max_seconds" in job.wait(60).detail


@pytest.mark.parametrize(
    ("stop_reason", "state"),
    [("deadline", "paused"), ("terminated", "paused"), ("cost_cap", "stopped"), ("completed", "finished")],
)
def test_the_workers_stop_reason_decides_whether_another_run_follows(world, stop_reason, state):
    job = world.submit("endpoint")
    world.endpoint_returns("job1", 2, stop_reason)

    assert job.advance().state == state
    job.advance()
    assert len(world.queue.accepted) == (2 if state == "paused" else 1)


def test_a_job_whose_reply_was_lost_is_not_repeated_and_gets_its_id_from_the_store(world):
    world.queue.run_faults = [LOSE_REPLY]
    job = world.submit("endpoint")
    with pytest.raises(TimeoutError):
        job.wait(600)
    assert job.status.runpod_id is None
    world.endpoint_returns("job1", 6, "completed")

    assert job.wait(60).state == "finished"
    assert job.status.runpod_id == "job1"
    assert len(world.queue.accepted) == 1


def job_with_lost_request(world):
    world.queue.run_faults = [LOSE_REQUEST]
    job = world.submit("endpoint", max_cost_usd=1, usd_per_hour=3.6)
    job.advance()
    return job


def test_a_lost_request_is_repeated_once_the_queue_has_stayed_empty(world):
    job = job_with_lost_request(world)

    assert world.poll_after(30, job).state == "queued"
    assert world.poll_after(3, job).state == "paused"
    assert world.queue.accepted == []
    assert job.advance().runpod_id == "job1"


def test_a_lost_request_is_not_repeated_while_a_worker_may_be_stuck_on_it(world):
    world.queue.jobs["unknown"] = {"status": "IN_PROGRESS"}
    job = job_with_lost_request(world)

    assert world.poll_after(300, job).state == "queued"
    assert world.poll_after(3, job).state == "failed"
    assert world.queue.accepted == []
    assert job.resume().runpod_id == "job1"


def test_the_time_of_a_worker_that_may_have_had_the_job_counts_towards_the_cap(world):
    world.queue.jobs["unknown"] = {"status": "IN_PROGRESS"}
    job = job_with_lost_request(world)
    world.poll_after(200, job)
    del world.queue.jobs["unknown"]
    world.poll_after(3, job)
    job.advance()

    (body,) = world.queue.accepted
    paid_seconds = 200 + body["policy"]["executionTimeout"] / 1000
    assert paid_seconds * body["input"]["params"]["usd_per_hour"] / 3600 <= 1


def test_a_job_that_stays_in_progress_after_its_result_is_ended_from_the_store(world):
    job = world.submit("endpoint")
    world.queue.jobs["job1"] = {"status": "IN_PROGRESS", "output": {"phase": "training", "step": 6}}
    assert job.advance().state == "running"
    world.store.save("job1", 6, stop_reason="completed")

    assert job.wait(600).state == "finished"
    assert len(world.queue.accepted) == 1
    assert world.queue.jobs["job1"]["status"] == "CANCELLED"


@pytest.mark.parametrize(("saves_again", "step"), [(True, 3), (False, 2)])
def test_a_cancel_waits_for_the_workers_last_save_but_not_for_ever(world, saves_again, step):
    job = world.submit("endpoint")
    world.store.save("job1", 2)

    assert job.cancel().detail == "Waiting for the worker's last save."
    assert world.poll_after(2 * GRACE_SECONDS - 3, job).state == "stopping"
    if saves_again:
        world.store.save("job1", 3, stop_reason="terminated")
    status = world.poll_after(3, job)
    assert status.state == "stopped"
    assert status.step == step


def test_a_lost_run_is_not_judged_while_the_store_is_down(world):
    job = world.submit("endpoint")
    world.store.save("job1", 6, stop_reason="completed")
    world.queue.jobs.clear()
    world.store.is_down = True

    assert job.advance().trouble == "The store is down."
    world.store.is_down = False
    assert job.wait(60).state == "finished"
    assert len(world.queue.accepted) == 1


@pytest.mark.parametrize(
    ("stop_reason", "refusal", "changes"),
    [
        ("completed", "more than 6 steps", {"steps": 12}),
        ("cost_cap", r"max_cost_usd .* above \$5\.", {"max_cost_usd": 8}),
    ],
)
def test_resuming_needs_a_higher_limit_and_sends_it(world, stop_reason, refusal, changes):
    job = world.submit("endpoint", max_cost_usd=5)
    world.endpoint_returns("job1", 6, stop_reason)
    job.wait(60)
    with pytest.raises(JobError, match=refusal):
        job.resume()

    assert job.resume(**changes).state == "queued"
    first, second = (body["input"]["params"] for body in world.queue.accepted)
    assert second.pop("max_seconds") >= min(first.pop("max_seconds"), 3600 * 5 / 4.39 - 61)
    assert second == first | changes


def test_a_job_is_sent_again_unchanged_after_each_deadline_until_it_is_done(world):
    job = world.submit("endpoint", max_seconds=15)
    for job_id, step in (("job1", 2), ("job2", 4)):
        world.endpoint_returns(job_id, step, "deadline")
        assert wait_for_state(job, "paused").detail.endswith(f"Training resumes from step {step}.")
        job.advance()
    world.endpoint_returns("job3", 6, "completed")

    fetch_finished(job)
    first, second, third = world.queue.accepted
    assert first == second == third


def test_a_job_that_runpod_times_out_is_sent_again_and_keeps_its_last_save(world):
    job = world.submit("endpoint")
    world.store.save("job1", 2)
    world.queue.jobs["job1"] = {"status": "FAILED", "error": "executionTimeout exceeded"}

    detail = wait_for_state(job, "paused").detail
    assert detail == "RunPod reports FAILED (executionTimeout exceeded). Training resumes from step 2."
    job.advance()
    world.endpoint_returns("job2", 6, "completed")
    fetch_finished(job)
    assert len(world.queue.accepted) == 2


def test_a_worker_that_hangs_is_cancelled_before_the_cap_is_spent(world):
    job = world.submit("endpoint", max_cost_usd=1)
    world.queue.jobs["job1"] = {"status": "IN_PROGRESS", "output": {"phase": "training", "step": 1}}
    started = world.clock.now()
    job.advance()

    assert world.poll_after(760, job).state == "running"
    status = job.wait(60)
    assert status.result["stop_reason"] == "cost_cap"
    assert world.queue.jobs["job1"]["status"] == "CANCELLED"
    assert 0.9 < (world.clock.now() - started + GRACE_SECONDS) * 4.39 / 3600 < 1
    assert 0.9 < status.usd < 1


def test_each_later_run_gets_only_the_time_that_the_cap_has_left(world):
    job = world.submit("endpoint", max_cost_usd=4.39, max_seconds=2000)  # The cap buys an hour.
    for number, seconds in ((1, 2060), (2, 1540)):
        world.store.save(f"job{number}", number, stop_reason="deadline")
        world.queue.jobs[f"job{number}"] = {"status": "TIMED_OUT", "executionTime": 1000 * seconds}
        wait_for_state(job, "paused")
        status = job.advance()

    assert status.result["stop_reason"] == "cost_cap"
    _, second = world.queue.accepted
    assert second["policy"]["executionTimeout"] == pytest.approx(1_540_000, abs=1000)
    assert second["input"]["params"]["max_seconds"] == second["policy"]["executionTimeout"] / 1000 - 60


def test_a_run_that_has_timed_out_counts_whole_however_late_it_was_first_seen(world):
    job = world.submit("endpoint", max_cost_usd=4.39)  # The cap buys an hour.
    world.store.save("job1", 2)
    world.queue.jobs["job1"] = {"status": "IN_PROGRESS"}
    world.poll_after(3000, job)
    world.queue.jobs["job1"] = {"status": "FAILED", "error": "executionTimeout exceeded"}
    world.clock.sleep(600)

    assert job.wait(3600).result["stop_reason"] == "cost_cap"
    assert len(world.queue.accepted) == 1


def test_a_default_cap_starts_afresh_when_the_job_is_resumed(world):
    job = world.submit("endpoint", max_cost_usd=2)
    with JobFolder(world.guarded_folders[0]).editing(world.clock) as edit:
        edit.record.default_cap_usd = 2
    result = world.store.save("job1", 6, stop_reason="completed") | {"cost": {"total_usd": 1.5}}
    world.queue.jobs["job1"] = {"status": "COMPLETED", "output": result}
    job.wait(60)

    cap = job.quote_resume(12)["max_cost_usd"]
    assert cap == pytest.approx(3.5, abs=0.02)
    longer = job.quote_resume(60_000)
    assert longer["max_cost_usd"] == pytest.approx(3 * longer["usd"], rel=0.01)
    assert job.resume(steps=12).max_cost_usd == cap
    assert world.queue.accepted[1]["input"]["params"]["max_cost_usd"] == cap


@pytest.mark.parametrize(("state", "minutes"), [("initializing", 30), ("unhealthy", 10)])
def test_workers_that_never_start_end_the_job_with_the_cause(world, state, minutes):
    world.queue.workers = {state: 1}
    job = world.submit("endpoint")

    assert world.poll_after(61, job).detail == f"The endpoint's worker is {state}."
    assert world.poll_after(60 * minutes - 3, job).state == "queued"
    status = world.poll_after(3, job)
    assert status.state == "failed"
    assert "cannot pull the image" in status.detail
    assert world.queue.jobs["job1"]["status"] == "CANCELLED"


def test_a_job_behind_a_busy_worker_waits_however_long_another_worker_takes_to_start(world):
    world.queue.workers = {"running": 1, "initializing": 1}
    job = world.submit("endpoint")

    assert [world.poll_after(3600, job).state for _ in range(2)] == ["queued", "queued"]


@pytest.mark.parametrize("clock_error", [-600, 600])
def test_a_workers_clock_does_not_change_the_wait_for_its_last_save(world, clock_error):
    world.store.worker_clock_error = clock_error
    job = world.submit("endpoint")
    world.store.save("job1", 2)

    assert job.cancel().state == "stopping"
    assert world.poll_after(2 * GRACE_SECONDS, job).state == "stopped"
