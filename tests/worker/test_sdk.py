"""rp_handler.py as a process, on the real runpod SDK, with the real trainer."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
import safetensors
import yaml

from lorapod.formats.lora_file import verified_lora
from tests.support import ROOT, eventually
from tests.support.handler import alive, send, train, use_upstream
from tests.support.media import photos
from tests.support.runpod_queue import RunPodQueue
from tests.support.weights import model_folder

HANDLER = [sys.executable, str(ROOT / "rp_handler.py")]
SECRETS = {"HF_TOKEN": "the-hub-token", "AWS_SECRET_ACCESS_KEY": "the-aws-key"}


@pytest.fixture
def request_for(tiny, tmp_path):
    def request(key="flux_dev", **params):
        small = {"resolution": 64, "config": {"train": {"dtype": "fp32"}, "sample": {"sample_steps": 2}}}
        paths = {"model_path": str(tiny(key)), "dataset_path": str(photos(tmp_path / "data"))}
        paths["store"] = str(tmp_path / "store")
        return {"model": key, "params": small | paths | params}

    return request


def trainers(worker):
    return [p for p in psutil.Process(worker.pid).children(recursive=True) if os.getpgid(p.pid) != worker.pid]


def training(queue, job_id):
    return eventually(lambda: [update for update in queue.progress(job_id) if update["step"]], 300)


def stored_block(name):
    """Return the process block of the job file in a job's store."""
    return yaml.safe_load(Path("store", name, "config.yaml").read_text())["config"]["process"][0]


def test_a_cancel_a_bad_request_and_a_following_job(request_for, tmp_path, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    with RunPodQueue() as queue, queue.worker(tmp_path / "log") as worker:
        queue.submit("cancelled", request_for(steps=10**6, name="cancelled", seed=7, sample_prompts=[]))
        update = training(queue, "cancelled")[0]
        timed = {"seconds_per_step", "eta_seconds", "usd", "stored_step", "unstored_seconds", "fraction", "previews"}
        assert update.keys() == {"job_name", "phase", "step", "steps_total", "loss", "tracking_url", *timed}
        running = trainers(worker)
        assert any("run.py" in " ".join(process.cmdline()) for process in running)
        queue.stops.put("cancelled")
        queue.submit("bad", {"params": {"steps": "ten"}})
        failed = queue.result("bad")
        assert failed["output"] == {"status": "error", "code": "invalid_request"}
        assert failed["error"][:12] == "params.steps"
        assert not any(alive(process.pid) for process in running)
        assert list(Path("store/cancelled").glob("cancelled_*.safetensors"))
        assert list(Path("store/cancelled").glob("resume/*.checkpoint"))

        queue.progress_delay = 1.5  # so that an update is in flight when the job ends
        following = request_for("wan22_14b", steps=8, name="following", trigger_word="${HF_TOKEN}")
        queue.submit("following", following, s3Config={"accessSecret": "the-s3-secret"})
        output = queue.result("following")["output"]
        assert output["status"] == "success"
        assert output["finished"]
        assert output["steps_done"] == 8
        assert len(output["loras"]) == 2
        assert [sample["prompt"][:11] for sample in output["samples"]] == ["${HF_TOKEN}"] * 4
        assert {"weights", "encoding", "loading", "training", "previews", "saving"} <= output["timings"].keys()
        assert min(output["trainable_parameters"], output["peak_memory_bytes"], *output["loss"].values()) > 0
        with safetensors.safe_open(output["loras"][0]["path"], "np") as lora:
            assert "${HF_TOKEN}" in lora.metadata()["ss_tag_frequency"]
        assert stored_block("cancelled")["training_seed"] == 7
        assert "training_seed" not in stored_block("following")
        assert "trigger_word" not in stored_block("cancelled")

        libraries = " ".join(region.path for region in psutil.Process(worker.pid).memory_maps())
        assert "_pydantic_core" in libraries
        assert "libtorch" not in libraries
        assert queue.progress("cancelled") == [body["output"] for body in queue.posted("cancelled")]
        for job_id in ("cancelled", "following"):
            steps = [update["step"] for update in queue.progress(job_id)]
            assert steps == sorted(steps) != []
        assert "status" not in queue.posted("following")[-1]

    log = (tmp_path / "log").read_text()
    assert "Running 2 fitness check(s)" in log
    assert "Step 8 of 8" in log
    written = [path.read_bytes() for top in ("workspace", "store") for path in Path(top).rglob("*") if path.is_file()]
    for secret in (*SECRETS.values(), "the-s3-secret", "the-queue-key"):
        assert secret not in log + json.dumps(queue.posts)
        assert not any(secret.encode() in data for data in written)


@pytest.mark.long
def test_sigterm_saves_posts_a_result_and_exits(request_for, tmp_path):
    with RunPodQueue() as queue, queue.worker(tmp_path / "log") as worker:
        queue.submit("job", request_for(steps=10**6, sample_prompts=[]))
        training(queue, "job")
        running = trainers(worker)
        worker.terminate()
        output = queue.result("job")["output"]
        assert output["finished"] is False
        assert output["stop_reason"] == "terminated"
        assert output["loras"][0]["path"].endswith(f"_{output['steps_done']:09d}.safetensors")
        assert worker.wait(120) == 0
        assert not any(alive(process.pid) for process in running)


@pytest.mark.long_but("9")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_a_local_run_leaves_no_trainer(tmp_path, monkeypatch, number):
    use_upstream(
        monkeypatch, tmp_path / "checkout", f"Path('{tmp_path}/started').touch(); import time; time.sleep(600)"
    )
    params = {
        "dataset_path": str(photos(tmp_path / "data")),
        "model_path": str(model_folder(tmp_path / "m", "wan22_14b")),
    }
    with subprocess.Popen(
        [*HANDLER, "--test_input", json.dumps({"input": {"params": params}})], process_group=0
    ) as worker:
        eventually((tmp_path / "started").exists)
        running = trainers(worker)
        assert len(running) == 3  # the trainer, its guard and the store's process
        os.killpg(worker.pid, number)  # as a terminal sends Ctrl-C
    eventually(lambda: not any(alive(process.pid) for process in running))


@pytest.mark.parametrize(("request_", "code"), [({"action": "list_models"}, 0), ({"action": "nope"}, 1)])
def test_test_input(request_, code):
    job = json.dumps({"input": request_, "s3Config": {"accessSecret": "the-s3-secret"}})
    done = subprocess.run([*HANDLER, "--test_input", job], capture_output=True, text=True)
    assert done.returncode == code
    assert ("flux_schnell" in done.stdout) == (code == 0)
    assert "the-s3-secret" not in done.stdout + done.stderr


def test_rp_serve_api(tmp_path, monkeypatch):
    use_upstream(monkeypatch, tmp_path / "checkout")
    params = {
        "dataset_path": str(photos(tmp_path / "data")),
        "model_path": str(model_folder(tmp_path / "m", "wan22_14b")),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(request):
        body = json.dumps({"input": request}).encode()
        headers = {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/runsync", body, headers)) as reply:
            return json.load(reply)

    with subprocess.Popen(
        [*HANDLER, "--rp_serve_api", "--rp_api_host", "127.0.0.1", "--rp_api_port", str(port)]
    ) as server:
        try:
            eventually(lambda: any(c.laddr.port == port for c in psutil.Process(server.pid).net_connections()))
            assert len(post({"params": params})["output"]["loras"]) == 2
            assert post({"params": {"lr": 1}})["status"] == "FAILED"
        finally:
            server.terminate()


@pytest.mark.long
def test_a_gpu_that_torch_cannot_use_fails_by_name(request_for, gpu, monkeypatch):
    """NVML shows a GPU, but the trainer's torch has none."""
    monkeypatch.setattr("lorapod.hardware.nvml.require_driver", lambda gpu: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    Path("mocks").mkdir()
    Path("mocks", "sitecustomize.py").write_text(
        "import os, lorapod.hardware.nvml as gpu\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\n"
        "card = gpu.Gpu(name='A', total_bytes=2**36, free_bytes=2**36, capability=(9, 0), driver_cuda=(13, 0))\n"
        "gpu.read_gpu = lambda index: card"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("mocks").absolute()))
    result = send(request_for())
    assert result["code"] == "gpu"
    assert "cannot use cuda:0" in result["error"]


@pytest.mark.long
def test_a_loss_that_really_diverges_keeps_the_last_good_save(request_for):
    result = send(
        request_for(
            steps=50,
            learning_rate=1e30,
            sample_prompts=[],
            save_every=1,
            name="n",
            config={"train": {"dtype": "fp32"}, "save": {"dtype": "fp32"}},
        )
    )
    assert result["code"] == "diverged"
    assert "Lower learning_rate" in result["error"]
    newest = max(Path("store/n").glob("n_*.safetensors"))
    assert f"The save of step {int(newest.stem[2:])} is in" in result["error"]
    assert verified_lora(newest)


def test_a_finished_lora_is_never_overwritten(request_for, tmp_path):
    (tmp_path / "out" / "n").mkdir(parents=True)
    (tmp_path / "out" / "n" / "n.safetensors").write_text("mine")
    assert train(**request_for(name="n", output_path="out")["params"])["code"] == "conflict"
    assert (tmp_path / "out" / "n" / "n.safetensors").read_text() == "mine"
