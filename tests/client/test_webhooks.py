"""A job's webhook, and `Client.handle_webhook` on a server with an empty home. Time is simulated."""

import json

import pytest

from lorapod.client import JobError
from lorapod.runpod_api.http import RefusedError
from tests.client.test_generate_jobs import store_pictures
from tests.client.test_takeover import SITE, before_next_call, submit
from tests.support.terminal import run_cli

HOOK = "https://example.invalid/hook/the-token"


def delivery(world, number, **claims):
    job_id = f"job{number}"
    return {"id": job_id, "input": world.queue.accepted[number - 1]["input"]} | world.queue.jobs[job_id] | claims


def handle(world, body, server="second", **options):
    return world.client(server).handle_webhook(body, **SITE | options)


def test_repeated_and_late_deliveries_send_a_paused_job_once_with_its_webhook(world):
    submit(world, webhook=HOOK)
    world.endpoint_returns("job1", 2, "deadline")
    paused = json.dumps(delivery(world, 1))

    for server, body in [("second", paused), ("second", paused.encode()), ("third", paused), ("first", paused)]:
        status = handle(world, body, server)
        assert (status.state, status.runpod_id) == ("queued", "job2")
    world.endpoint_returns("job2", 6, "completed")
    assert handle(world, delivery(world, 2)).state == "finished"
    world.queue.jobs.clear()
    assert handle(world, paused, "fourth").result["steps_done"] == 6
    assert [body["webhook"] for body in world.queue.accepted] == [HOOK, HOOK]
    assert "the-token" not in repr(status)


@pytest.mark.parametrize("claim", ["COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"])
def test_a_forged_delivery_changes_nothing(world, claim):
    submit(world, webhook=HOOK)
    output = {"status": "success", "finished": True, "job_name": "n", "store": "hf://other/repo"}

    for run_id in ("job1", "unknown"):
        assert handle(world, delivery(world, 1, id=run_id, status=claim, output=output)).state == "queued"
    assert world.queue.jobs == {"job1": {"status": "IN_QUEUE"}}


def test_a_run_that_is_forged_to_be_a_generate_request_is_still_sent_again(world):
    submit(world, webhook=HOOK)
    world.queue.jobs["job1"] = {"status": "TIMED_OUT"}
    handle(world, delivery(world, 1, input={"action": "generate"}))

    assert handle(world, delivery(world, 1)).runpod_id == "job2"


@pytest.mark.parametrize(("ending", "state"), [("FAILED", "queued"), ("TIMED_OUT", "queued"), ("CANCELLED", "stopped")])
def test_a_delivery_without_output_is_settled_with_no_wait_for_its_worker(world, ending, state):
    submit(world, webhook=HOOK)
    world.store.save("job1", 2)
    world.queue.jobs["job1"] = {"status": ending}
    started = world.clock.now()

    assert handle(world, delivery(world, 1)).state == state
    assert world.clock.now() == started
    world.store.save("job1", 3, stop_reason="terminated")
    assert world.client("second").job("n").fetch()["steps_done"] == 3


@pytest.mark.parametrize(
    "body",
    [b"\xff", "[]", "[" * 100_000, {}, {"id": "../x"}, {"id": "x"}, {"id": "x", "output": {"job_name": "../other"}}],
    ids=range(7),
)
def test_a_body_that_names_no_job_is_an_invalid_request(world, body):
    with pytest.raises(JobError) as raised:
        handle(world, body)
    assert raised.value.code == "invalid_request"


def test_it_raises_while_the_store_is_down_so_that_runpod_calls_again(world):
    submit(world, webhook=HOOK)
    world.endpoint_returns("job1", 2, "deadline")
    world.store.is_down = True
    with pytest.raises(JobError, match="store is down"):
        handle(world, delivery(world, 1))

    world.store.is_down = False
    assert handle(world, {"id": "job1"}, "first").runpod_id == "job2"


@pytest.mark.parametrize("server", ["first", "second"])
def test_a_generate_requests_delivery_gives_its_pictures(world, server):
    client = world.client("first")
    request = {"action": "generate", "model": "qwen_image", "params": {"prompts": ["a", "b"], "store": SITE["store"]}}
    client.submit(client.prepare(request, endpoint="abc123", webhook=HOOK))
    (body,) = world.queue.accepted
    world.queue.jobs["job1"] = {"status": "COMPLETED", "output": store_pictures(world, body["input"], "job1")}

    status = handle(world, delivery(world, 1, output={"images": []}), server)
    assert (body["webhook"], status.state, len(status.result["images"])) == (HOOK, "finished", 2)


@pytest.mark.parametrize(
    ("where", "url", "fix"),
    [("pod", HOOK, "--endpoint"), ("local", HOOK, "--endpoint"), ("endpoint", "the-token", "such as https://")],
)
def test_a_webhook_that_cannot_be_called_is_refused_and_not_shown(world, where, url, fix):
    said = run_cli(*world.train_command(where), "--webhook", url, "--yes", code=2).stderr

    assert fix in said
    assert "the-token" not in said


def test_runpods_refusal_does_not_show_the_webhook(world, monkeypatch):
    def refuse():
        raise RefusedError("queue the job", 400, f"cannot parse {HOOK}")

    before_next_call(monkeypatch, world.queue, "run", refuse)
    with pytest.raises(JobError, match="does not accept the webhook") as raised:
        submit(world, webhook=HOOK)
    assert "the-token" not in str(raised.value)
