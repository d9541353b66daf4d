"""A job never fetches or shows the files of another job with its name. Time is simulated."""

from pathlib import Path

import pytest

from lorapod.client import JobError
from lorapod.core.results import error_result
from lorapod.formats.request_digest import PROGRESS_KEY, request_digest
from tests.client.worlds import fetch_finished
from tests.support.cloud import LOSE_REQUEST
from tests.support.terminal import run_cli

PREVIEW = "samples/1__000000000_0.jpg"
SHARED_FILES = (PREVIEW, "report.html", "log.txt", "captions/a.txt")


def store_shared_files(world, owner):
    world.store.put(dict.fromkeys(SHARED_FILES, owner) | {"metrics.jsonl": b'{"step": 1, "loss": 0.5}\n'})


def their_job_finishes(world):
    store_shared_files(world, b"theirs")
    return world.store.save("their-job", 6, stop_reason="completed", data="theirs")


def assert_shows_nothing(job):
    result = job.fetch()
    glimpse = job.glimpse()
    assert (result["finished"], result["steps_done"], job.status.step) == (False, 0, 0)
    assert (result["loras"], result["samples"], result["report"], result["captions_path"]) == ([], [], None, None)
    assert (glimpse.previews, glimpse.curves, job.log()) == ([], {"loss": []}, "")


@pytest.mark.parametrize("ending", ["conflict", "cancel", "unclaimed result"])
def test_a_job_that_never_owned_its_name_has_no_files(world, ending):
    their_result = their_job_finishes(world)
    job = world.submit("endpoint")
    if ending == "conflict":
        world.queue.jobs["job1"] = {"status": "FAILED", "output": error_result(JobError("conflict", "It is taken."))}
    elif ending == "cancel":
        job.cancel()
    else:  # An older worker returns the store's newest save when it is stopped early.
        world.store.record_attempt("job1", claim=0, ended="cost_cap")
        stopped = their_result | {"finished": False, "stop_reason": "cost_cap"}
        world.queue.jobs["job1"] = {"status": "COMPLETED", "output": stopped}
    job.wait(60)

    assert_shows_nothing(job)
    assert "n has no LoRA in the store" in run_cli("pull", code=3).stdout
    assert not Path("output/n").exists()


def test_another_jobs_files_in_the_output_folder_are_neither_listed_nor_changed(world):
    theirs = [Path("output/n", name) for name in ("report.html", "result.json", "captions/a.txt")]
    theirs[-1].parent.mkdir(parents=True)
    for path in theirs:
        path.write_text("theirs")
    job = world.submit("endpoint")
    job.cancel()

    assert_shows_nothing(job)
    assert [path.read_text() for path in theirs] == ["theirs"] * 3


def test_another_jobs_captions_are_set_aside_and_not_mixed_in(world):
    Path("output/n/captions").mkdir(parents=True)
    Path("output/n/captions/b.txt").write_text("theirs")
    job = world.submit("endpoint")
    store_shared_files(world, b"mine")
    world.endpoint_returns("job1", 6, "completed")

    assert [path.name for path in Path(fetch_finished(job)["captions_path"]).iterdir()] == ["a.txt"]
    assert Path("output/n/captions.earlier-1/b.txt").read_text() == "theirs"


def test_a_job_that_gave_up_its_name_shows_nothing_of_the_next_owner(world):
    job = world.submit("endpoint")
    world.store.record_attempt("job1", ended="terminated")
    job.cancel()
    their_job_finishes(world)

    assert_shows_nothing(job)


def test_an_earlier_owners_previews_are_not_shown_before_the_first_save(world):
    world.store.record_attempt("their-job", data="theirs", ended="terminated")
    store_shared_files(world, b"theirs")
    job = world.submit("endpoint")
    world.store.record_attempt("job1")
    assert_shows_nothing(job)

    world.store.save("job1", 2)
    store_shared_files(world, b"mine")
    assert [preview.file for preview in job.glimpse().previews] == [PREVIEW]
    assert job.log() == "mine"


def test_a_finished_job_that_a_worker_returns_again_comes_with_its_report(world):
    store_shared_files(world, b"mine")
    result = world.store.save("an-earlier-request", 6, stop_reason="completed")
    job = world.submit("endpoint")
    world.queue.jobs["job1"] = {"status": "COMPLETED", "output": result}

    assert Path(fetch_finished(job)["report"]["path"]).read_text() == "mine"


def test_another_jobs_result_is_not_taken_for_that_of_a_run_that_ended_alike(world):
    world.store.save("their-job", 4, stop_reason="terminated", data="theirs")
    job = world.submit("endpoint")
    world.store.record_attempt("job1", claim=0, fingerprint={}, ended="terminated")

    assert job.cancel().step == 0


def test_another_customers_job_is_not_adopted_for_a_lost_id_and_so_is_not_cancelled(world):
    world.queue.run_faults = [LOSE_REQUEST]
    job = world.submit("endpoint")
    world.queue.jobs["their-job"] = {"status": "IN_PROGRESS"}
    world.store.save("their-job", 2, data="theirs", progress={PROGRESS_KEY: request_digest({"params": {"name": "n"}})})

    assert job.advance().runpod_id is None
    job.cancel(force=True)
    assert job.wait(600).state == "stopped"
    assert world.queue.jobs["their-job"]["status"] == "IN_PROGRESS"


def test_a_requests_digest_survives_runpods_rewriting_of_its_json():
    assert request_digest({"a": 2.0, "b": [0.5]}) == request_digest({"b": [0.5], "a": 2}) != request_digest({"a": 2})


@pytest.mark.parametrize(("stored", "step"), [("whole", 6), ("missing", 2), ("another", 2)])
def test_a_final_lora_is_fetched_if_its_worker_was_lost_right_after_the_upload(world, stored, step):
    job = world.submit("endpoint")
    world.store.save("job1", 6)
    (attempt,) = world.store.attempts()
    world.store.save("job1", 2, announced_save=attempt.save)
    if stored == "missing":
        del world.store.files["n_6.safetensors"]
    elif stored == "another":
        world.store.files["n_6.safetensors"] = b"another job's"
    job.cancel(force=True)

    assert [lora["file"] for lora in job.fetch()["loras"]] == [f"n_{step}.safetensors"]


def test_pull_names_an_earlier_job_that_has_a_lora_if_the_latest_has_none(world):
    first = world.submit("endpoint")
    world.queue.jobs["job1"] = {"status": "COMPLETED", "output": world.store.save("job1", 6, stop_reason="completed")}
    first.wait(60)
    first.fetch()
    world.submit("endpoint").cancel()

    assert f"lorapod pull {first.id}" in run_cli("pull", "n", code=3).stderr
    assert "has finished" in run_cli("pull", first.id).stdout


def test_a_final_lora_is_fetched_if_a_lost_worker_has_written_it_again(world):
    job = world.submit("endpoint")
    world.store.save("job1", 6, data="written again")
    (second_try,) = world.store.attempts()
    content = world.store.files["n_6.safetensors"]
    world.store.save("job1", 6)
    world.store.files["n_6.safetensors"] = content
    world.store.record_attempt("second try", announced_save=second_try.save)
    job.cancel(force=True)

    assert Path(job.fetch()["loras"][0]["path"]).read_bytes() == content


@pytest.mark.parametrize(("step", "stop_reason"), [(6, None), (4, None), (4, "deadline")])
def test_a_step_that_two_workers_have_saved_is_fetched_as_the_later_one_wrote_it(world, step, stop_reason):
    """The second worker found no checkpoint of that step, and two runs on a GPU never give the same bytes."""
    job = world.submit("endpoint")
    world.store.save("job1", step, data="written again")
    (second_try,) = world.store.attempts()
    content = world.store.files[f"n_{step}.safetensors"]
    world.store.save("job1", step, stop_reason=stop_reason)
    world.store.files[f"n_{step}.safetensors"] = content
    world.store.record_attempt("second try", save=second_try.save)
    job.cancel(force=True)

    assert Path(job.fetch()["loras"][0]["path"]).read_bytes() == content
