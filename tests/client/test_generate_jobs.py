"""A `generate` request as a job: its money, its end and its place in the history. The test plays the worker."""

import hashlib
import json
from pathlib import Path

import pytest

from lorapod.client import JobError
from lorapod.formats.generated_folder import GeneratedFolder
from lorapod.formats.pod_order import progress_line
from lorapod.formats.request_digest import request_digest
from tests.client.worlds import running_job
from tests.support.cloud import LOSE_REPLY, LOSE_REQUEST
from tests.support.laptop import WHERE
from tests.support.media import photo
from tests.support.terminal import cli_json, run_cli

COMMAND = ["generate", "--model", "qwen_image", "--prompt", "a cat", "--store", "hf://me/loras", "--yes"]


def prepare(world, where, model="qwen_image", **params):
    params = {"prompts": ["a cat", "a dog"], "store": "hf://me/loras"} | params
    return world.client().prepare({"action": "generate", "model": model, "params": params}, **WHERE[where])


def submit(world, where, **params):
    return world.client().submit(prepare(world, where, **params))


def store_pictures(world, sent, job_id, *, count=2, stores_result=True):
    """Store pictures as a worker does, and return its result. A request of these tests is finished with two."""
    folder = GeneratedFolder.of(None, request_digest(sent), job_id)
    images = []
    for number in range(1, count + 1):
        key = f"{folder.prefix}{number:03d}_seed1.png"
        world.store.files[key] = f"{job_id} {number}".encode()
        images.append({"file": key, "sha256": hashlib.sha256(world.store.files[key]).hexdigest(), "seed": 1})
    result = {"status": "success", "images": images, "sheet": None, "finished": count == 2, "warnings": []}
    result["stop_reason"] = "completed" if count == 2 else "terminated"
    if stores_result:
        world.store.files[folder.result_key] = json.dumps(result | {"format": 1}).encode()
    return result


def endpoint_generates(world, number=1, **options):
    return store_pictures(world, world.queue.accepted[number - 1]["input"], f"job{number}", **options)


def endpoint_finishes(world, number=1):
    world.queue.jobs[f"job{number}"] = {"status": "COMPLETED", "output": endpoint_generates(world, number)}


def contents(result):
    return [Path(image["path"]).read_text() for image in result["images"]]


def test_equal_requests_are_separate_capped_jobs_beside_the_training_job(world):
    training = world.submit("endpoint")
    offer = prepare(world, "endpoint")
    first = world.client().submit(offer)
    world.clock.sleep(1)
    second = submit(world, "endpoint")

    assert world.client().submit(offer).id == first.id
    _, one, other = (body["input"]["params"] for body in world.queue.accepted)
    assert one["seed"] != other["seed"]
    timeout_hours = world.queue.accepted[1]["policy"]["executionTimeout"] / 3.6e6
    assert offer.quote["usd"] < timeout_hours * one["usd_per_hour"] <= one["max_cost_usd"]
    assert world.client().job().id == training.id
    assert [job["job_name"] for job in cli_json("jobs")["jobs"]] == ["n", first.name, second.name]

    endpoint_finishes(world, 2)
    assert first.wait().state == "finished"
    assert [job["job_name"] for job in cli_json("jobs")["jobs"]] == ["n", second.name]
    assert contents(cli_json("pull", first.name)) == ["job2 1", "job2 2"]
    for command in (["resume"], ["saves"], ["publish", "--repo", "me/other"]):
        assert "trains nothing" in cli_json(*command, first.name, code=2)["error"]


def test_the_history_keeps_only_recent_requests(world):
    offers = [prepare(world, "endpoint") for _ in range(24)]
    unfetched = world.client().submit(offers[0])
    endpoint_finishes(world)
    unfetched.wait()
    for number, offer in enumerate(offers[1:], 2):
        job = world.client().submit(offer)
        endpoint_finishes(world, number)
        job.wait()
        job.fetch()
        world.clock.sleep(1)

    names = [job.name for job in world.client().jobs("generate")]
    assert names == [unfetched.name, *(offer.name for offer in offers[3:])]
    world.clock.seconds += 8 * 24 * 3600
    latest = submit(world, "endpoint")
    assert [job.name for job in world.client().jobs("generate")] == [latest.name]


def test_a_lost_reply_finds_its_own_pictures_and_sends_nothing_again(world):
    submit(world, "endpoint", seed=1)
    endpoint_finishes(world)
    world.queue.run_faults = [LOSE_REPLY]
    job = submit(world, "endpoint", seed=1)
    assert world.queue.accepted[0] == world.queue.accepted[1]
    assert world.poll_after(5, job).state == "queued"

    endpoint_finishes(world, 2)

    assert job.wait().state == "finished"
    assert contents(job.fetch()) == ["job2 1", "job2 2"]
    assert len(world.queue.accepted) == 2


def test_a_request_that_never_arrived_fails_and_its_uploads_go(world):
    world.queue.run_faults = [LOSE_REQUEST]
    prompt = {"prompt": "a hat", "ctrl_img": str(photo(Path("a.png")))}
    job = submit(world, "endpoint", model="qwen_image_edit", prompts=[prompt])
    assert len(world.store.files) == 1

    status = job.wait()

    assert status.state == "failed"
    assert "Send the request again" in status.detail
    assert (world.queue.accepted, world.store.files) == ([], {})


def test_ctrl_c_cancels_and_keeps_what_the_worker_stores_after_that(world):
    def press_ctrl_c():
        raise KeyboardInterrupt

    progress = {"phase": "generating", "images_done": 1, "images_total": 2}
    world.clock.call_later(1, lambda: world.queue.jobs.update(job1={"status": "IN_PROGRESS", "output": progress}))
    world.clock.call_later(10, press_ctrl_c)
    world.clock.call_later(16, lambda: endpoint_generates(world, count=1))

    result = cli_json(*COMMAND, "--prompt", "a dog", "--endpoint", "abc123", code=130)

    assert world.queue.jobs["job1"]["status"] == "CANCELLED"
    assert (result["finished"], contents(result)) == (False, ["job1 1"])


def test_a_damaged_picture_or_a_foreign_path_is_not_written(world):
    job = submit(world, "endpoint")
    endpoint_finishes(world)
    first, second = job.wait().result["images"]
    world.store.files[second["file"]] = b"damaged"
    with pytest.raises(JobError, match="checksum"):
        job.fetch()
    assert [path.name for path in job.folder.iterdir()] == [Path(first["file"]).name]

    other = submit(world, "endpoint")
    endpoint_finishes(world, 2)
    world.queue.jobs["job2"]["output"]["images"][0]["file"] = "../../outside.png"
    other.wait()
    with pytest.raises(JobError, match="invalid file path"):
        other.fetch()


def test_a_pod_has_a_cap_and_no_volume_and_is_not_replaced(world):
    job = submit(world, "pod")
    order = world.order("pod1")
    assert (order.action, order.keeps_disk, order.usd_left) == ("generate", False, job.status.max_cost_usd)
    assert "mounts" not in world.rest.bodies[0]
    world.pod_prints("pod1", progress_line({"id": "x", "phase": "generating", "images_done": 1, "images_total": 2}))
    assert world.poll_after(5, job).step == 1
    store_pictures(world, {}, order.run, count=1, stores_result=False)

    world.rest.delete_pod("pod1")

    assert job.wait().state == "failed"
    assert len(world.rest.bodies) == 1
    assert contents(job.fetch()) == [f"{order.run} 1"]


def test_the_guard_removes_a_pod_at_its_cap(world):
    job = submit(world, "pod", max_cost_usd=0.5)
    world.pod_prints("pod1", progress_line({"phase": "weights"}))

    world.run_guard()

    assert world.rest.pods_left == {}
    assert (job.status.state, job.status.result["stop_reason"]) == ("stopped", "cost_cap")
    assert job.status.usd <= 0.5


def test_another_computer_sees_and_ends_a_generating_pod(world, monkeypatch):
    training = running_job(world)
    job = submit(world, "pod")
    monkeypatch.setenv("LORAPOD_HOME", str(Path("other").absolute()))

    listed = {each["job_name"]: each["action"] for each in cli_json("jobs")["jobs"]}
    run_cli("cancel", "--force", job.name)

    assert listed == {training.name: "train", job.name: "generate"}
    assert list(world.rest.pods_left) == ["pod1"]
    assert world.client("other").job().name == training.name


def test_yes_rents_nothing_that_was_not_asked_for(world):
    failure = cli_json(*COMMAND, code=1)

    assert failure["code"] == "gpu"
    assert "--pod auto" in failure["error"]
    assert (world.rest.bodies, world.queue.accepted) == ([], [])
