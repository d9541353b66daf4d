"""What `resume` refuses before it asks, and the steps that it adds. Time is simulated."""

import pytest

from lorapod.client import JobError
from tests.client.worlds import running_job
from tests.support.terminal import run_cli


def ended_job(world, step, stop_reason, **changes):
    job = world.submit("endpoint")
    world.endpoint_returns("job1", step, stop_reason)
    world.queue.jobs["job1"]["output"] |= changes
    assert job.wait(60).has_ended
    return job


@pytest.mark.parametrize(("step", "stop_reason"), [(6, "completed"), (4, "cost_cap")])
def test_a_plus_adds_to_the_total(world, step, stop_reason):
    ended_job(world, step, stop_reason)

    output = run_cli("resume", "--steps", "+500", "--yes", "--detach")

    assert f"from step {step} to step 506" in output.stderr
    assert world.queue.accepted[-1]["input"]["params"]["steps"] == 506


def test_a_resumed_pod_shows_only_its_own_output(world):
    job = world.submit("pod")
    world.pod_prints("pod1", "The first run")
    job.advance()
    world.pod_finishes("pod1")
    assert job.wait(60).has_ended
    assert "The first run" in job.log()
    world.clock.call_later(10, lambda: world.pod_prints("pod2", "The second run"))
    world.clock.call_later(60, lambda: world.pod_returns("pod2", 8, "completed"))

    output = run_cli("resume", "--steps", "+2", "--yes").stderr

    assert "The second run" in output
    assert "The first run" not in output


@pytest.mark.parametrize(
    ("step", "stop_reason", "steps", "cause"),
    [
        (6, "completed", [], "has finished"),
        (6, "completed", ["--steps", "+0"], "has finished"),
        (4, "cost_cap", ["--steps", "3"], "has already trained 4 steps"),
        (4, "cost_cap", ["--steps", "-3"], "--steps must be a whole number"),
        (4, "early_stop", ["--steps", "+500"], "validation.patience"),
    ],
)
def test_a_resume_that_would_train_nothing_is_refused_before_the_question(world, step, stop_reason, steps, cause):
    ended_job(world, step, stop_reason, finished=stop_reason != "cost_cap")

    output = run_cli("resume", *steps, typed="y\n", code=2)

    assert cause in output.stderr
    assert "Resume?" not in output.stderr
    assert len(world.queue.accepted) == 1


def test_a_job_whose_name_another_has_taken_is_not_resumed(world):
    job = world.submit("endpoint")
    world.store.record_attempt("job1", ended="terminated")
    job.cancel()
    world.store.save("their-job", 6, stop_reason="completed", data="theirs")

    with pytest.raises(JobError, match="Another job has saved"):
        job.resume()
    assert len(world.queue.accepted) == 1


def test_a_failed_job_resumes_from_its_last_save_and_not_from_its_last_step(world):
    job = world.submit("endpoint")
    world.queue.jobs["job1"] = {"status": "IN_PROGRESS", "output": {"phase": "training", "step": 5, "stored_step": 2}}
    job.advance()
    world.queue.jobs["job1"] = {
        "status": "FAILED",
        "error": "It crashed.",
        "output": {"status": "error", "code": "gpu"},
    }
    assert job.wait(60).step == 5

    assert "resuming from step 2" in run_cli("resume", "--yes", "--detach").stderr


def test_a_total_below_a_save_that_the_client_has_not_seen_is_refused(world):
    job = world.submit("endpoint")
    world.store.record_attempt("job1", ended="terminated")
    job.cancel()
    world.store.save("job1", 4, stop_reason="terminated")  # The cancelled worker saves late.

    with pytest.raises(JobError, match="already trained 4 steps"):
        job.resume(steps=3)
    assert len(world.queue.accepted) == 1


def test_a_stop_while_the_store_is_down_keeps_the_step_of_the_last_save(world):
    job = running_job(world)
    world.pod_reaches("pod1", 5, stored_step=4)
    world.poll_after(3, job)
    world.store.is_down = True

    status = job.cancel(force=True)

    assert (status.state, status.step, status.stored_step) == ("stopped", 4, 4)
    assert job.resume_problems(steps=3).keys() == {"steps"}


def test_a_resumed_job_shows_its_saved_step_while_it_starts(world):
    job = running_job(world)
    job.cancel()
    world.pod_returns("pod1", 4, "terminated")
    world.poll_after(3, job)

    assert job.resume().step == 4
    world.pod_reaches("pod2", 0, phase="weights")
    assert world.poll_after(3, job).step == 4


def test_a_cap_that_is_spent_already_is_refused(world):
    job = running_job(world)
    world.poll_after(600, job)
    job.cancel(force=True)

    with pytest.raises(JobError, match="already cost"):
        job.resume(max_cost_usd=0.5)
    assert len(world.rest.bodies) == 1


def test_a_job_that_has_done_more_than_its_total_shows_no_step_beyond_it(world):
    job = world.submit("endpoint")
    world.endpoint_returns("job1", 260, "completed")

    status = world.poll_after(3, job)

    assert (status.step, status.steps_total) == (260, 260)
