"""`generate` through the real command line and the real worker, on the toy model."""

import hashlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lorapod.client import Client, JobError, stock_image
from lorapod.demo import MODEL
from tests.support import ROOT, eventually
from tests.support.cloud.stock import add_offline_stock_image
from tests.support.fake_uv import FakeUv
from tests.support.media import photo
from tests.support.terminal import cli_json
from tests.support.toy_jobs import toy_job_files, toy_lora, write_toy_job

QUICK = ["--prompt", "ohwx on sand", "--steps", "2", "--seed", "1"]
PLACES = {"local": [], "endpoint": ["--endpoint", "abc123"], "pod": ["--pod", "H100"]}


@pytest.fixture
def toy(laptop):
    """A computer whose RunPod image has the real trainer, and the toy in FLUX's place."""
    laptop.cloud.image_env = {"LORAPOD_PARAM_MODEL_PATH": str(MODEL), "FOREIGN_FOLDER": str(laptop.folder)}
    return laptop


def pixels(result):
    """Check each file against its checksum, and return the pictures."""
    for entry in [*result["images"], result["sheet"]]:
        assert hashlib.sha256(Path(entry["path"]).read_bytes()).hexdigest() == entry["sha256"]
    return [np.asarray(Image.open(image["path"])).tobytes() for image in result["images"]]


def stored_keys(laptop, name):
    client = Client()
    offer = client.prepare({"action": "generate", "model": "zimage", "params": {"prompts": ["a"]}}, endpoint="abc123")
    store = client.services.open_store(offer.store, name)
    try:
        return store.keys("", deep=True)
    finally:
        store.close()


def train(laptop, where, model_path=MODEL):
    """Train the toy for two steps, as the job n."""
    config = {"train": {"dtype": "fp32", "ema_config": {"use_ema": False}}}
    params = {"name": "n", "dataset_path": "photos", "trigger_word": "ohwx", "resolution": 64, "config": config}
    params |= {"steps": 2, "save_every": 1, "learning_rate": 0.02, "sample_prompts": []}
    params |= {"model_path": str(model_path)} if where == "local" else {}
    Path("request.json").write_text(json.dumps({"model": "flux_dev", "params": params}))
    return laptop.run("train", "request.json", *PLACES[where], "--yes")


def test_here_strengths_and_steps_are_compared(laptop):
    store = write_toy_job()
    before = sorted(Path(store).rglob("*"))

    done = laptop.run("generate", "toy", "--store", store, *QUICK, "--strength", "0,1", "--step", "1,2")

    (folder,) = Path("output").iterdir()
    result = json.loads((folder / "result.json").read_text())
    assert [(image["strength"], image["step"]) for image in result["images"]] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    base, base_again, early, late = pixels(result)
    assert base == base_again
    assert len({base, early, late}) == 3
    assert result["sheet"]["path"] in done.stdout
    assert len(list(folder.iterdir())) == 6
    assert sorted(Path(store).rglob("*")) == before
    assert "no jobs" in laptop.run("jobs").stdout


@pytest.mark.long
def test_a_local_job_is_found_from_another_folder_and_after_a_move(laptop, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    start = Path.cwd()
    Path("models").mkdir()
    Path("models/toy").symlink_to(MODEL)
    train(laptop, "local", model_path="models/toy")
    other = write_toy_job(name="n", steps=(7,))
    Path("empty").mkdir()
    monkeypatch.chdir("empty")

    def offer(**params):
        return Client().prepare({"action": "generate", "params": {"name": "n", "prompts": ["a"]} | params})

    for params in ({}, {"store": str(start / "output")}, {"store": "."}):
        assert offer(**params).sent["params"]["model_path"] == str(start / "models/toy")
    assert offer(store=other).loras == ["n (step 7)"]

    monkeypatch.chdir(start)
    Path("output").rename("moved")
    with pytest.raises(JobError, match="If you moved it"):
        offer()
    assert offer(store="moved").loras == ["n (step 2)"]


def test_an_endpoint_reads_a_job_from_its_store_and_stays_warm(toy):
    for key, content in toy_job_files("n", model_path="me/toy").items():
        toy.store.write(key, content)
    request = {"params": {"name": "n", "prompts": ["ohwx"], "sample_steps": 2, "step": [1, 2]}}

    first, second = (Client().generate(request, endpoint="abc123") for _ in range(2))

    assert toy.endpoint.accepted[0]["input"]["params"]["name"] == "n"
    assert (first["was_loaded"], second["was_loaded"]) == (False, True)
    assert [image["step"] for image in first["images"]] == [1, 2]
    assert len({*pixels(first), *pixels(second)}) == 4


def test_a_pod_gets_a_local_job_and_a_file_and_removes_itself(toy):
    store = write_toy_job(model_path="me/toy")
    loras = ["toy@0.5", f"{toy_lora('style', seed=5)}@0.25"]

    done = toy.run("generate", *loras, "--store", store, *QUICK, "--step", "1,2", *PLACES["pod"], "--json", typed="y\n")

    before, _ = done.stderr.split("Start? [y/N]")
    assert all(text in before for text in ("toy (step 1, 2) at strength 0.5", "Quote", "Cap"))
    result = json.loads(done.stdout)
    assert result["images"][0]["loras"] == [
        {"name": "toy", "strength": 0.5, "step": 1},
        {"name": "style_transformer", "strength": 0.25, "step": None},
    ]
    assert len(set(pixels(result))) == 2
    assert toy.cloud.pods_left == []
    assert not any("input-" in key for key in stored_keys(toy, "_generated"))


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["hf"], indirect=True)
def test_a_job_from_an_endpoint_gives_one_picture_everywhere(toy):
    assert "lorapod generate n --prompt 'ohwx on a beach'" in train(toy, "endpoint").stderr

    results = [toy.json("generate", *QUICK, *flags, "--yes") for flags in PLACES.values()]

    here, on_endpoint, on_pod = map(pixels, results)
    assert here == on_endpoint == on_pod
    assert cli_json("pull")["job_name"] == "n"
    assert len(cli_json("jobs")["jobs"]) == 1
    assert "lorapod generate n" in toy.run("saves").stderr

    failure = toy.json("generate", *QUICK, "--model-path", "black-forest-labs/FLUX.1-dev", "--yes", code=1)
    assert "--endpoint abc123" in failure["error"]
    assert len(toy.endpoint.accepted) == 2


@pytest.mark.long
def test_a_name_never_means_another_jobs_files(toy, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    train(toy, "local")
    for key, content in toy_job_files("n").items():
        toy.store.write(key, content)
    toy.endpoint.settings["env"] |= {"LORAPOD_STORE": toy.store.url, "LORAPOD_PARAM_MODEL_PATH": str(MODEL)}

    here = toy.json("generate", "n", *QUICK)
    on_endpoint = toy.json("generate", "n", *QUICK, *PLACES["endpoint"], "--yes")
    as_file = toy.json("generate", "output/n/n.safetensors", *QUICK, "--model-path", str(MODEL), "--width", "64")

    assert pixels(here) == pixels(on_endpoint)
    assert (as_file["model"], len(pixels(as_file))) == ("flux_dev", 1)


@pytest.mark.long
@pytest.mark.parametrize("where", PLACES)
def test_ctrl_c_ends_the_bill_and_keeps_what_is_done(toy, where):
    store = write_toy_job(model_path=MODEL if where == "local" else "me/toy")
    seeds = ",".join(map(str, range(100)))
    words = ["toy", "--store", store, "--prompt", "ohwx", "--steps", "100", "--seed", seeds, "--yes", "--json"]
    command = toy.start("generate", *words, *PLACES[where])
    eventually(lambda: any(job.status.step > 1 for job in Client().jobs("generate")))

    command.send_signal(signal.SIGINT)

    assert command.wait() == 130, toy.said()
    result = json.loads((toy.folder / "out.txt").read_text())
    assert not result["finished"]
    assert 0 < len(pixels(result)) < 100
    assert toy.cloud.pods_left == []
    assert not any("input-" in key for key in stored_keys(toy, "_generated"))


@pytest.mark.long
@pytest.mark.parametrize(("key", "suffix"), [("qwen_image_edit", ".png"), ("wan22_14b_i2v", ".mp4")])
def test_an_edit_and_a_clip_start_from_an_uploaded_control(toy, tiny, key, suffix):
    toy.cloud.image_env["LORAPOD_PARAM_MODEL_PATH"] = str(tiny(key))
    size = ["--width", "64", "--height", "64", *(["--num-frames", "5"] if suffix == ".mp4" else [])]
    control = str(photo(Path("before.png")))

    result = toy.json("generate", "--model", key, "--control", control, *QUICK, *size, *PLACES["endpoint"], "--yes")

    (image,) = result["images"]
    assert Path(image["path"]).suffix == suffix
    assert hashlib.sha256(Path(image["path"]).read_bytes()).hexdigest() == image["sha256"]


@pytest.mark.long
def test_a_pod_from_the_stock_image_generates(toy, monkeypatch):
    add_offline_stock_image(toy.cloud, monkeypatch)
    toy.cloud.image_env["LORAPOD_ALLOWED_ROOTS"] = str(MODEL)
    store = write_toy_job(model_path="me/toy")
    params = {"name": "toy", "store": store, "prompts": ["ohwx"], "sample_steps": 2}

    result = Client().generate({"params": params}, pod="H100")

    assert len(pixels(result)) == 1
    (pod,) = toy.cloud.pods.values()
    assert (pod.body["image"], pod.status) == (stock_image.IMAGE, "TERMINATED")


@pytest.mark.long
def test_a_plain_install_first_installs_the_trainer(laptop, tmp_path, monkeypatch):
    uv = FakeUv(tmp_path / "uv", monkeypatch)
    plain = tmp_path / "plain"
    plain.mkdir()
    loopback_only = (ROOT / "tests" / "support" / "loopback" / "sitecustomize.py").read_text()
    without_torch = "from lorapod.bootstrap import trainer\ntrainer.is_in_this_python = lambda: False\n"
    (plain / "sitecustomize.py").write_text(f"{loopback_only}\n{without_torch}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(plain), os.environ["PYTHONPATH"]]))

    result = laptop.json("generate", "toy", "--store", write_toy_job(), *QUICK)

    assert len(pixels(result)) == 1
    assert len(uv.pids) == 1
