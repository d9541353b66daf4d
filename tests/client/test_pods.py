"""Whatever breaks, no pod is left and no result is lost."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from lorapod.client import Client, JobError
from tests.support import eventually
from tests.support.cloud import KEY, LOSE_REPLY, LOSE_REQUEST
from tests.support.cloud.machines import kill_all_with
from tests.support.laptop import steps_in

CREATE, H100, A100 = "POST /v2/pods", "NVIDIA H100 80GB HBM3", "NVIDIA A100 80GB PCIe"
STUCK_ONCE = "while step == 3 and not first and not stops: time.sleep(0.01)"


@pytest.fixture(autouse=True)
def _no_pod_is_left(laptop):
    yield
    assert [pod.id for pod in laptop.cloud.pods_left if "LORAPOD_POD_ORDER" in pod.body.get("env", {})] == []
    assert not any(pod.restarts for pod in laptop.cloud.pods.values())


def finished(job):
    status = job.wait(300)
    assert status.state == "finished", status.detail
    result = job.fetch()
    assert steps_in(result["loras"][0]["path"]) == 6
    return result


def shut_the_lid(laptop):
    kill_all_with("LORAPOD_HOME", str(laptop.folder / "state"))


def only_pod(laptop):
    (pod,) = laptop.cloud.pods.values()
    return pod


@pytest.mark.long_but("s3")
@pytest.mark.parametrize("laptop", ["s3", "hf"], indirect=True)
def test_a_pod_removes_itself_with_no_one_watching(laptop):
    job = laptop.submit("pod")
    shut_the_lid(laptop)
    eventually(lambda: not laptop.cloud.pods_left)

    assert finished(job)["cost"]["pod_usd"] > 0
    assert KEY not in json.dumps(only_pod(laptop).body)


@pytest.mark.long
def test_the_block_reaches_runpod_and_the_screen_has_links_logs_and_gpu_use(laptop):
    laptop.cloud.sold_out.add(H100)
    laptop.does("time.sleep(0.5)")
    block = {"gpu": ["H100", "A100 PCIe"], "cloud": "community", "container_disk_gb": 77, "volume_gb": 20}
    block |= {"env": {"WORD": "a b"}, "start_command": 'echo "it says $WORD"', "max_price_per_gpu_hour": 3}
    done = laptop.run(*laptop.train_command("pod", block)[:-1], "auto", "--yes")

    body = only_pod(laptop).body
    assert (body["gpu"]["id"], body["cloud"], body["disk"]) == (A100, "COMMUNITY", 77)
    assert body["mounts"] == {"persistent": {"size": 20, "path": "/workspace"}}
    for shown in ("at $2.69 an hour, else", "console.runpod.io/pods?id=pod2", "ssh pod2@", "GPU 97%", "of at most 20"):
        assert shown in done.stderr
    assert done.stderr.count("it says a b") == 1


def test_no_capacity_says_what_to_try(laptop):
    laptop.cloud.sold_out.add(H100)
    with pytest.raises(JobError, match=r"no instances currently available.*--pod auto"):
        laptop.submit("pod")


def test_no_balance_says_so(laptop):
    laptop.cloud.has_balance = False
    with pytest.raises(JobError, match="add credit"):
        laptop.submit("pod")


@pytest.mark.long_but("lose the reply")
@pytest.mark.parametrize("fault", [LOSE_REPLY, LOSE_REQUEST, 500, 429])
def test_a_create_without_an_answer_makes_exactly_one_pod(laptop, fault):
    laptop.cloud.fail(CREATE, fault)
    finished(laptop.submit("pod"))

    assert len(laptop.cloud.pods) == 1


@pytest.mark.long
def test_a_pod_that_never_starts_is_removed_even_after_its_client_is_killed(laptop):
    block = {"image": "no/such:image", "start_timeout_minutes": 0.1}
    client = laptop.start(*laptop.train_command("pod", block), "--yes")
    eventually(lambda: laptop.cloud.pods)
    client.kill()
    client.wait()

    eventually(lambda: not laptop.cloud.pods_left)
    assert "had not started after 6 s" in laptop.json("watch", code=1)["error"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("block", "does", "cause"),
    [
        ({}, "raise JobError('gpu', 'It broke.')", "It broke"),
        ({"start_command": "exit 7"}, "", "runpod.start_command"),
        ({"start_command": "sleep 1000", "idle_minutes": 0.05}, "", "did nothing for 0.05 minutes"),
    ],
)
def test_a_pod_that_fails_or_idles_removes_itself_and_is_not_replaced(laptop, block, does, cause):
    laptop.does(does)
    job = laptop.submit("pod", block)
    shut_the_lid(laptop)
    eventually(lambda: not laptop.cloud.pods_left)

    assert (job.wait(60).state, len(laptop.cloud.pods)) == ("failed", 1)
    assert cause in job.status.detail


@pytest.mark.long
@pytest.mark.parametrize("limit", ["stop_after", "terminate_after"])
def test_at_its_time_limit_a_pod_saves_and_removes_itself(laptop, limit):
    laptop.does(STUCK_ONCE)
    job = laptop.submit("pod", {limit: "20s"})
    shut_the_lid(laptop)
    eventually(lambda: not laptop.cloud.pods_left)

    assert (job.wait(60).state, len(laptop.cloud.pods)) == ("stopped", 1)
    result = job.fetch()
    assert (result["stop_reason"], steps_in(result["loras"][0]["path"])) == ("deadline", 4)


@pytest.mark.long
def test_the_cap_counts_the_whole_life_of_the_pod(laptop):
    laptop.cloud.catalog[H100]["price"]["secure"] = 360
    laptop.does(STUCK_ONCE)
    job = laptop.submit("pod", {"start_command": "sleep 3"}, max_cost_usd=2.5)

    assert job.wait(300).result["stop_reason"] == "cost_cap"
    assert job.status.result["cost"]["total_usd"] < 2.5 - 0.3
    assert (job.status.step, len(laptop.cloud.pods)) == (4, 1)


@pytest.mark.long_but("TERMINATED")
@pytest.mark.parametrize("status", ["TERMINATED", "ERROR"])
def test_a_pod_that_dies_is_replaced_and_the_job_resumes(laptop, status):
    laptop.does(STUCK_ONCE)
    job = laptop.submit("pod", max_cost_usd=5)
    laptop.wait_for_checkpoint(2)
    only_pod(laptop).end(status)

    assert (finished(job)["resumed_from_step"], len(laptop.cloud.pods)) == (2, 2)


def test_ctrl_c_saves_and_terminates(laptop):
    laptop.hold_at(3)
    client = laptop.start(*laptop.train_command("pod"), "--yes", "--json")
    laptop.wait_for_checkpoint(2)
    client.send_signal(signal.SIGINT)

    assert client.wait(300) == 130, laptop.said()
    assert steps_in(json.loads(Path("out.txt").read_text())["loras"][0]["path"]) == 4


@pytest.mark.long
def test_ctrl_c_while_the_pod_starts_removes_it(laptop):
    client = laptop.start(*laptop.train_command("pod", {"image": "a/slow:image"}), "--yes")
    eventually(lambda: laptop.cloud.pods)
    client.send_signal(signal.SIGINT)

    assert client.wait(300) == 130, laptop.said()
    assert "Traceback" not in laptop.said()


@pytest.mark.long
def test_detach_leaves_it_running_and_another_computer_can_list_and_cancel_it(laptop):
    strangers = [{"name": name, "image": "other", "gpu": {"id": A100}} for name in ("a", "b", "c", "lorapod-n-1234")]
    theirs = [laptop.cloud.add_pod(body).id for body in strangers]
    laptop.hold_at(3)
    laptop.run(*laptop.train_command("pod"), "--yes", "--detach")
    laptop.wait_for_checkpoint(2)
    shut_the_lid(laptop)
    shutil.rmtree(laptop.folder / "state")

    (listed,) = laptop.json("jobs")["jobs"]
    assert (listed["job_name"], listed["state"], listed["usd"] > 0) == ("n", "running", True)
    assert "There is no job" in laptop.json("cancel", theirs[-1], code=2)["error"]
    assert laptop.json("cancel", listed["runpod_id"])["step"] == 4
    assert steps_in(laptop.json("pull", code=3)["loras"][0]["path"]) == 4
    assert [pod.id for pod in laptop.cloud.pods_left] == theirs


@pytest.mark.long
def test_with_an_unreadable_store_a_job_can_still_be_ended_and_its_save_fetched_later(laptop):
    laptop.hold_at(3)
    job = laptop.submit("pod")
    laptop.wait_for_checkpoint(2)
    laptop.store.proxy.fault = lambda request: 403

    assert job.cancel(force=True).state == "stopped"
    laptop.store.proxy.fault = lambda request: None
    assert steps_in(job.fetch()["loras"][0]["path"]) == 2


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["hf"], indirect=True)
def test_a_look_without_the_stores_token_does_not_take_a_finished_job_for_lost(laptop, monkeypatch):
    job = laptop.submit("pod")
    shut_the_lid(laptop)
    eventually(lambda: not laptop.cloud.pods_left)
    with monkeypatch.context() as without:
        without.delenv("HF_TOKEN")
        assert "HF_TOKEN" in eventually(lambda: Client().job().refresh().trouble)

    finished(job)
    assert len(laptop.cloud.pods) == 1


def test_keys_that_may_expire_are_not_given_to_a_pod(laptop, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "for-an-hour")
    with pytest.raises(JobError, match="keys are temporary"):
        laptop.submit("pod")


def test_a_log_dir_of_this_computer_is_not_sent(laptop):
    offer = Client().prepare(laptop.request(config={"log_dir": "output/.tensorboard"}), pod="H100")

    assert "log_dir" not in offer.sent["params"]["config"]
    assert any(warning.startswith("log_dir") for warning in offer.warnings)


@pytest.mark.long
def test_a_pod_whose_key_may_not_delete_stops_and_is_removed_from_outside(laptop):
    laptop.cloud.pod_key_may = {"GET", "POST"}
    job = laptop.submit("pod")
    shut_the_lid(laptop)
    eventually(lambda: only_pod(laptop).status == "EXITED")

    finished(job)


@pytest.mark.long
def test_a_pod_whose_key_may_do_nothing_uses_the_one_that_it_is_given(laptop, monkeypatch):
    laptop.cloud.pod_key_may = set()
    monkeypatch.setenv("LORAPOD_POD_API_KEY", KEY)
    job = laptop.submit("pod")
    shut_the_lid(laptop)
    eventually(lambda: not laptop.cloud.pods_left)

    assert finished(job)["cost"]["usd_per_hour"] == 4.39


@pytest.mark.long
def test_a_lora_that_the_store_refuses_is_sent_again_before_the_pod_goes(laptop):
    refused = []

    def fault(request):
        if request.method == "PUT" and request.path.endswith("/n.safetensors") and len(laptop.attempts()) < 2:
            return refused.append(request) or 503
        return None

    laptop.store.proxy.fault = fault
    finished(laptop.submit("pod", {"env": {"LORAPOD_RETRY_SECONDS": "2"}}))

    assert refused
    assert len(laptop.cloud.pods) == 1


@pytest.mark.long
def test_a_pod_whose_volume_has_the_only_copy_is_stopped_and_kept_until_cancelled(laptop):
    laptop.hold_at(5)
    job = laptop.submit("pod", {"volume_gb": 10, "idle_minutes": 0.3, "env": {"LORAPOD_RETRY_SECONDS": "2"}})
    laptop.wait_for_checkpoint(4)
    laptop.store.proxy.fault = lambda request: 503
    laptop.let_go()
    eventually(lambda: only_pod(laptop).status != "RUNNING")
    laptop.store.proxy.fault = lambda request: None

    assert "may hold a LoRA that the store lacks" in job.wait(300).detail
    assert "is billed until `lorapod cancel n`" in laptop.run("jobs").stderr
    assert only_pod(laptop).status == "EXITED"
    assert steps_in(only_pod(laptop).machine.disk / "workspace/output/n/n.safetensors") == 6
    job.cancel()


@pytest.mark.parametrize(
    ("pod", "block", "cause"),
    [
        ("H100", {"spot": True}, "no longer offers spot pods.*--pod auto"),
        ("H100", {"bid_per_gpu": 0.2}, "no longer offers spot pods"),
        ("H100", {"cloud": "spot"}, "no longer offers spot pods"),
        ("H100", {"min_memory_in_gb": 64}, "cannot choose a host by its RAM.*larger GPU"),
        ("H100", {"min_vcpu_count": 8}, "cannot choose a host by its vCPUs"),
        ("H100", {"min_download": 500}, "bandwidth.*network_volume"),
        ("H100", {"gpu_type": "H100"}, "did you mean gpu"),
        ("H100", {"env": {"LORAPOD_MAX_SECONDS": "soon"}}, "LORAPOD_MAX_SECONDS must be a number"),
        ("H100", {"terminate_after": 0}, "-1 for no limit"),
        ("H100", {"volume_gb": 10, "network_volume": "vol1"}, "takes only one"),
        (
            "H100",
            {"max_price_per_gpu_hour": 1},
            r"\$4.39 an hour, above the ceiling.*cheapest that fits is the .*A4000",
        ),
        ("auto", {"max_price_per_gpu_hour": 0.01}, "raise max_price_per_gpu_hour"),
        ("A40", {"cloud": "community"}, "not offered in RunPod's community cloud"),
        ("V100", {}, "cannot train in bf16"),
        ("H9000", {}, "no GPU called"),
    ],
)
def test_what_runpod_cannot_do_is_refused_with_the_alternative(laptop, pod, block, cause):
    with pytest.raises(JobError, match=cause):
        Client().prepare(laptop.request(block), pod=pod)


def test_runpods_schema_accepts_a_pod_with_a_template_and_a_network_volume(laptop):
    job = laptop.submit("pod", {"template": "tpl1", "network_volume": "vol1", "gpu_count": 2})
    body = only_pod(laptop).body
    job.cancel(force=True)

    assert body["templateId"] == "tpl1"
    assert body["dataCenterIds"] == ["EU-RO-1"]
