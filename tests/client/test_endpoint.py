import json
import signal
from pathlib import Path

import pytest

from lorapod.client import Client, JobError
from tests.support import eventually
from tests.support.cloud import LOSE_REPLY, LOSE_REQUEST, QUEUE_ONLY_KEY
from tests.support.laptop import steps_in
from tests.support.s3 import SECRET

RUN, STATUS = "POST /ai/v2/abc123/run", "GET /ai/v2/abc123/status/.*"
LORA = Path("output/n/n.safetensors")


def finished(job):
    status = job.wait(300)
    assert status.state == "finished", status.detail
    result = job.fetch()
    assert steps_in(result["loras"][0]["path"]) == result["steps_total"]
    return result


def test_a_small_job_goes_inline_with_limits_that_agree(laptop):
    laptop.hold_at(3)
    job = laptop.submit("endpoint", name=None, max_cost_usd=2)

    assert job.wait_until_ready(300).state == "running"
    status = eventually(lambda: (status := job.advance()).step == 3 and status)
    assert (status.loss, status.steps_total, status.usd > 0) == (1, 6, True)
    laptop.let_go()
    result = finished(job)

    (body,) = laptop.endpoint.accepted
    params, policy = body["input"]["params"], body["policy"]
    assert params["name"] == job.name == result["job_name"]
    assert sorted(params["dataset_files"]) == ["0.png", "0.png.txt", "1.png", "1.png.txt", "lorapod-pack"]
    assert 600 <= params["max_seconds"] < policy["executionTimeout"] / 1000 < policy["ttl"] / 1000
    assert "s3Config" not in body
    assert result["cost"]["usd_per_hour"] == 4.18
    assert all(Path(each["path"]).is_file() for each in (*result["samples"], result["report"]))


@pytest.mark.long
def test_an_endpoint_without_keys_gets_this_computers_with_the_job_and_no_file_keeps_them(laptop):
    laptop.endpoint.settings["env"] = {"LORAPOD_ALLOW_PRIVATE_URLS": "1"}
    finished(laptop.submit("endpoint"))

    assert laptop.endpoint.accepted[0]["s3Config"]["accessSecret"] == SECRET
    assert not [path for path in laptop.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.long
def test_429s_5xx_and_lost_connections_are_ridden_out(laptop):
    laptop.cloud.fail(RUN, 429)
    laptop.cloud.fail(STATUS, 500, LOSE_REQUEST, 429, LOSE_REPLY, 503)
    laptop.cloud.fail("GET /v2/.*", 502, LOSE_REPLY)
    finished(laptop.submit("endpoint"))

    assert (len(laptop.endpoint.accepted), laptop.cloud.calls.count(RUN)) == (1, 2)


@pytest.mark.long
@pytest.mark.parametrize("fault", [LOSE_REPLY, LOSE_REQUEST, 502])
def test_a_submit_without_an_answer_makes_exactly_one_job(laptop, fault):
    laptop.cloud.fail(RUN, fault)
    finished(laptop.submit("endpoint"))

    assert (len(laptop.endpoint.accepted), len(laptop.attempts())) == (1, 1)


@pytest.mark.long
def test_a_job_whose_id_was_lost_says_how_to_cancel_it(laptop):
    laptop.cloud.has_workers = False
    laptop.cloud.fail(RUN, LOSE_REPLY)
    job = laptop.submit("endpoint")

    assert "RunPod's console" in job.cancel().detail
    assert "RunPod's console" in laptop.run("cancel", "--force").stderr


def test_no_balance_names_the_fix_and_the_job_can_go_on_after_it(laptop):
    laptop.cloud.has_balance = False
    failure = laptop.json(*laptop.train_command("endpoint"), "--yes", code=1)

    assert (failure["code"], failure["job_name"]) == ("runpod", "n")
    assert "add credit" in failure["error"]
    laptop.cloud.has_balance = True
    assert laptop.json("resume", "--yes")["finished"]


@pytest.mark.long
def test_a_job_is_sent_again_after_each_deadline_until_it_is_done(laptop):
    laptop.does("while step == 3 and not first and not stops: time.sleep(0.01)")
    result = finished(laptop.submit("endpoint", max_seconds=15))

    assert result["resumed_from_step"] == 4
    assert [each["ended"] for each in sorted(laptop.attempts(), key=lambda a: a["updated"])] == [
        "deadline",
        "completed",
    ]
    assert laptop.endpoint.accepted[0] == laptop.endpoint.accepted[1]


@pytest.mark.long
def test_at_its_cap_it_is_not_sent_again_until_the_cap_is_raised(laptop):
    laptop.cloud.catalog["NVIDIA H100 80GB HBM3"]["price"]["serverless"] = 360
    laptop.does("while step == 3 and not first and not stops: time.sleep(0.01)")
    result = laptop.json(*laptop.train_command("endpoint", max_cost_usd=1.5), "--yes", code=3)

    assert (result["stop_reason"], len(laptop.endpoint.accepted)) == ("cost_cap", 1)
    assert result["cost"]["total_usd"] <= 1.5
    assert steps_in(result["loras"][0]["path"]) == 4
    assert "pass a max_cost_usd above 1.5" in laptop.json("resume", "--yes", code=2)["error"]
    assert laptop.json("resume", "--max-cost-usd", "30", "--yes")["resumed_from_step"] == 4


@pytest.mark.long
def test_runpods_own_timeout_loses_nothing(laptop):
    laptop.does("while step == 3 and not first and not stops: time.sleep(0.01)")
    job = laptop.submit("endpoint")
    laptop.wait_for_checkpoint(2)
    laptop.endpoint.time_out()

    assert finished(job)["resumed_from_step"] >= 2
    assert len(laptop.endpoint.accepted) == 2


@pytest.mark.long
def test_the_same_command_after_a_killed_client_takes_up_its_job(laptop):
    laptop.hold_at(3)
    command = laptop.train_command("endpoint", name=None)
    client = laptop.start(*command, "--yes")
    eventually(lambda: "step 3/6" in laptop.said() or "Training" in laptop.said())
    client.kill()
    client.wait()
    laptop.let_go()
    eventually(lambda: Client().statuses()[0].state == "finished")

    done = laptop.run(*command, "--json")
    assert "has been started already" in done.stderr
    assert json.loads(done.stdout)["finished"]
    assert len(laptop.endpoint.accepted) == 1


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["s3", "hf"], indirect=True)
def test_jobs_watch_and_pull_work_from_the_store_once_runpod_has_forgotten(laptop):
    started = laptop.json(*laptop.train_command("endpoint"), "--yes", "--detach")
    eventually(lambda: laptop.endpoint.jobs[started["runpod_id"]]["status"] == "COMPLETED")
    laptop.endpoint.forget()

    (listed,) = laptop.json("jobs")["jobs"]
    assert (listed["job_name"], listed["state"], listed["step"], listed["usd"] > 0) == ("n", "finished", 6, True)
    assert laptop.json("watch")["finished"]
    laptop.run("pull", "n", "--out", "elsewhere")
    assert steps_in(LORA) == steps_in("elsewhere/n/n.safetensors") == 6
    assert len(laptop.endpoint.accepted) == 1


@pytest.mark.long
def test_ctrl_c_saves_and_fetches(laptop):
    laptop.hold_at(3)
    client = laptop.start(*laptop.train_command("endpoint"), "--yes", "--json")
    laptop.wait_for_checkpoint(2)
    client.send_signal(signal.SIGINT)

    assert client.wait(300) == 130, laptop.said()
    result = json.loads(Path("out.txt").read_text())
    assert (result["finished"], result["stop_reason"]) == (False, "terminated")
    assert steps_in(result["loras"][0]["path"]) == result["steps_done"] >= 3
    assert len(laptop.endpoint.accepted) == 1


@pytest.mark.long
def test_a_workers_failure_is_told_and_its_last_save_can_be_pulled(laptop):
    laptop.does("if step == 4: raise JobError('gpu', 'It broke.')")
    failure = laptop.json(*laptop.train_command("endpoint"), "--yes", code=1)

    assert (failure["code"], failure["error"].startswith("It broke.")) == ("gpu", True)
    assert steps_in(laptop.json("pull", code=3)["loras"][0]["path"]) == 4
    assert len(laptop.endpoint.accepted) == 1


def test_nothing_is_spent_without_a_yes(laptop):
    command = laptop.train_command("endpoint")

    assert "pass --yes" in laptop.run(*command, code=2).stderr
    assert "Nothing was started" in laptop.run(*command, typed="\n", code=2).stderr
    assert (laptop.endpoint.accepted, laptop.store.versions()) == ([], {})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda laptop, env: laptop.store.client.delete_bucket(Bucket=laptop.store.bucket), "bucket"),
        (lambda laptop, env: setattr(laptop.store.proxy, "fault", lambda request: 403), "this computer's"),
        (lambda laptop, env: env.delenv("LORAPOD_STORE"), "has no store"),
        (lambda laptop, env: env.setenv("LORAPOD_STORE", "/tmp/loras"), "would not outlive"),
        (lambda laptop, env: env.setenv("LORAPOD_STORE", "hf://me/loras"), "has no HF_TOKEN"),
        (lambda laptop, env: env.setenv("RUNPOD_API_KEY", "wrong"), "set RUNPOD_API_KEY"),
        (lambda laptop, env: env.delenv("RUNPOD_API_KEY"), "RUNPOD_API_KEY is not set"),
        (lambda laptop, env: laptop.cloud.endpoints.clear(), "no endpoint abc123"),
        (lambda laptop, env: laptop.endpoint.settings["workers"].update(max=0), "lorapod deploy --endpoint abc123"),
        (lambda laptop, env: Path("photos/0.png").write_text("no picture"), "0.png"),
    ],
)
def test_what_would_lose_the_result_is_found_before_spending(laptop, monkeypatch, change, cause):
    change(laptop, monkeypatch)

    with pytest.raises(JobError, match=cause):
        laptop.submit("endpoint")
    assert laptop.endpoint.accepted == []


@pytest.mark.long
def test_a_key_that_may_only_send_jobs_is_enough(laptop, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", QUEUE_ONLY_KEY)
    laptop.endpoint.settings["env"]["LORAPOD_ALLOW_PRIVATE_URLS"] = "1"
    client = Client()
    offer = client.prepare(laptop.request(), endpoint="abc123")

    assert offer.quote["usd"] is None
    assert any("has no price" in warning for warning in offer.warnings)
    finished(client.submit(offer))


def test_a_store_on_a_network_volume_is_reached_through_its_s3_api(laptop, monkeypatch):
    laptop.cloud.volumes[laptop.store.bucket], laptop.cloud.has_workers = "EU-RO-1", False
    laptop.endpoint.settings |= {"networkVolumes": [laptop.store.bucket]}
    monkeypatch.setenv("LORAPOD_STORE", "/runpod-volume/my loras")
    with pytest.raises(JobError, match="RUNPOD_S3_ACCESS_KEY_ID"):
        laptop.submit("endpoint")
    monkeypatch.setenv("LORAPOD_RUNPOD_S3_URL", laptop.store.env["AWS_ENDPOINT_URL"])
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"RUNPOD_S3_{name}", laptop.store.env[f"AWS_{name}"])

    job = laptop.submit("endpoint")
    laptop.store.write("log.txt", b"from the volume")

    assert laptop.endpoint.accepted[0]["input"]["params"]["store"] == "/runpod-volume/my loras"
    assert job.log() == "from the volume"


@pytest.mark.long
def test_previews_and_losses_can_be_seen_before_the_first_save(laptop):
    laptop.hold_at(1)
    job = laptop.submit("endpoint", save_every=100, max_seconds=10_000)
    seen = eventually(lambda: job.advance() and (seen := job.glimpse()).previews and seen.curves["loss"] and seen)

    assert [(each.step, (job.folder / each.file).read_text()) for each in seen.previews] == [(0, "0 0")]
    assert (seen.curves["loss"], laptop.store.checkpoints()) == ([(1, 1)], [])
