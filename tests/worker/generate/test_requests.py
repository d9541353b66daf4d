"""The `generate` action through the real handler, with a stand-in for the generating process."""

import asyncio
import base64
import hashlib
import json
import os
import signal
from pathlib import Path

import pytest
import requests
from PIL import Image

import rp_handler
from lorapod.demo import MODEL as TOY
from lorapod.formats.generated_folder import SHARED_NAME, GeneratedFolder
from lorapod.formats.request_digest import request_digest
from lorapod.hardware.nvml import GIB
from lorapod.models import MODELS
from lorapod.worker import kept_store
from lorapod.worker.deadline import Deadline
from lorapod.worker.dispatch import Worker
from tests.support import eventually, weights
from tests.support.generation import random_lora
from tests.support.handler import alive
from tests.support.media import photo
from tests.support.toy_jobs import toy_job_files, write_toy_job

HANGS = {"prompt": "b", "neg": "time.sleep(600)"}


def lora(name="style", seed=1):
    return str(random_lora("flux_dev", TOY, name, seed=seed).files["transformer"])


def stored_result(result):
    return json.loads(Path(result["folder"], "result.json").read_text())


def workspace_files():
    files = Path("workspace").rglob("*")
    return [path for path in files if path.suffix in (".png", ".jpg", ".safetensors") or "inline" in path.name]


def test_pictures_are_ordered_by_prompt_strength_and_seed(worker, tasks):
    prompts = ["a cat --w 32 [trigger]", {"prompt": "猫", "seed": 9, "width": 100}]
    result = worker.generate(prompts=prompts, loras=[{"source": lora(), "strength": 2}], strength=[1, 0.5], seed=[3, 4])

    images = result["images"]
    assert [(image["prompt"], image["strength"], image["seed"], image["width"]) for image in images] == [
        *((prompts[0], strength, seed, 64) for strength in (1, 0.5) for seed in (3, 4)),
        *(("猫", strength, 9, 96) for strength in (1, 0.5)),
    ]
    assert images[0]["loras"] == [{"name": "style_transformer", "strength": 2, "step": None}]
    assert (images[0]["sample_steps"], images[0]["guidance_scale"]) == (20, 4)
    for file in (*images, result["sheet"]):
        assert hashlib.sha256(Path(file["path"]).read_bytes()).hexdigest() == file["sha256"]
    assert (result["finished"], result["stop_reason"], result["was_loaded"]) == (True, "completed", False)
    assert stored_result(result)["images"] == images
    assert [update["images_done"] for update in worker.updates if update["phase"] == "generating"] == list(range(7))
    assert len(tasks()) == 1


def test_a_retry_has_the_same_seed_and_folder_and_another_request_has_its_own(worker, tasks):
    results = [worker.generate(job_id) for job_id in ("a", "a", "b", "local_test", "local_test")]
    outcomes = [(result["images"][0]["seed"], result["folder"]) for result in results]
    assert outcomes[0] == outcomes[1]
    assert [len(set(column)) for column in zip(*outcomes, strict=True)] == [4, 4]
    assert worker.generate("a", prompts=["a dog"])["folder"] != results[0]["folder"]
    assert [result["was_loaded"] for result in results] == [False, True, True, True, True]
    assert len({task["pid"] for task in tasks()}) == 1


@pytest.mark.parametrize("kind", ["folder", "s3", pytest.param("hf", marks=pytest.mark.long)])
def test_a_job_of_the_first_release_gives_its_lora_and_its_settings(worker, tasks, stored_jobs, kind):
    store = stored_jobs(kind)
    before = store.files("finished")
    request = worker.request(model=None, name="finished", store=store.url, prompts=["[trigger] on ice"])
    result = worker.send(request)

    (image,) = result["images"]
    assert (result["model"], result["plan"]["dtype"]) == ("flux_dev", "fp32")
    assert (image["prompt"], image["step"], image["width"], image["height"]) == ("ohwx on ice", 3, 32, 32)
    folder = GeneratedFolder.of("finished", request_digest(request), "job-1")
    assert hashlib.sha256(store.read(image["file"], "finished")).hexdigest() == image["sha256"]
    stored = json.loads(store.read(folder.result_key, "finished"))
    assert stored["images"] == [{key: value for key, value in image.items() if key != "url"}]
    assert before.items() <= store.files("finished").items()
    if kind == "s3":
        assert requests.get(image["url"], timeout=10).content == Path(image["path"]).read_bytes()

    stacked = worker.generate(store=store.url, loras=[{"name": "half", "strength": 0.5}, {"name": "finished"}])
    assert [tuple(each.values()) for each in stacked["images"][0]["loras"]] == [("half", 0.5, 1), ("finished", 1, 3)]
    first, second = (task["pictures"][0]["loras"][-1]["files"]["transformer"] for task in tasks())
    assert first == second  # it was not downloaded again
    assert Path(first).read_bytes() == before["finished.safetensors"]


@pytest.mark.parametrize("then", ["pass", "fail('trainer')"])
@pytest.mark.parametrize("kind", ["folder", "s3", pytest.param("hf", marks=pytest.mark.long)])
def test_no_picture_stays_of_a_job_that_is_deleted_meanwhile(worker, tasks, stored_jobs, kind, then):
    store = stored_jobs(kind)
    waits = f"while not Path('deleted').exists(): time.sleep(0.02)\n{then}"
    request = worker.request(name="finished", store=store.url, prompts=["a", {"prompt": "b", "neg": waits}])

    async def delete_between_the_pictures():
        generating = asyncio.create_task(worker.handle(request))
        while not any(update.get("images_done") for update in worker.updates):
            await asyncio.sleep(0.02)
        deletion = {"action": "delete", "params": {"name": "finished", "store": store.url}}
        assert (await Worker(rp_handler.ACTIONS).handle({"id": "other", "input": deletion}))["deleted_files"]
        Path("deleted").touch()
        return await generating

    result = worker.runner.run(delete_between_the_pictures())
    assert (result["code"], "was deleted" in result["error"]) == ("conflict", True)
    prefix = GeneratedFolder.of("finished", request_digest(request), "job-1").prefix
    names = [Path(picture["path"]).name for picture in tasks()[0]["pictures"]] + ["sheet.jpg", "result.json"]
    assert [name for name in names if store.read(prefix + name, "finished")] == []
    assert [path for path in workspace_files() if path.suffix != ".safetensors"] == []


@pytest.mark.parametrize("job", [{"name": "toy"}, {"loras": [{"name": "toy"}]}])
def test_each_step_is_generated_with_its_own_save(worker, tasks, job):
    store = write_toy_job(steps=(1, 2, 3))
    result = worker.generate(store=store, step=[2, 1], **job)
    assert [image["step"] for image in result["images"]] == [2, 1]
    used = [Path(picture["loras"][0]["files"]["transformer"]).read_bytes() for picture in tasks()[0]["pictures"]]
    assert used == [Path(store, "toy", f"toy_{step:09d}.safetensors").read_bytes() for step in (2, 1)]


def test_a_job_is_found_in_the_output_path_and_the_cache_is_bounded(worker, tasks, stored_jobs, monkeypatch):
    monkeypatch.setattr(kept_store, "CACHE_BYTES", 0)
    result = worker.generate(name="half", output_path=stored_jobs("folder").url)
    assert (result["store"], result["images"][0]["step"], len(tasks())) == (None, 1, 1)
    assert workspace_files() == []


@pytest.mark.parametrize(
    ("params", "code", "words"),
    [
        ({"name": "other"}, "invalid_request", "There is no job at"),
        ({"name": "finished", "step": 2}, "invalid_request", "Choose one of these steps: 3"),
        ({"name": "finished", "model": "qwen_image"}, "invalid_request", "was trained on flux_dev"),
        ({"name": "half"}, "store", "does not match its checksum"),
        ({"loras": "absent.safetensors"}, "invalid_request", "does not exist"),
        ({"loras": "store://resume/input-a.safetensors"}, "invalid_request", "Send the files again"),
        ({"loras": "store://../finished/finished.safetensors"}, "invalid_request", "must have the form"),
        ({"prompts": [{"prompt": "a", "ctrl_img": "a.png"}]}, "invalid_request", "takes no ctrl_img"),
        ({"num_frames": 5}, "invalid_request", "makes still pictures"),
        ({"distilled": True}, "invalid_request", "has no distilled sibling"),
        ({"max_cost_usd": 1}, "invalid_request", "price is unknown"),
        ({"prompts": ["hf_" + "a" * 34]}, "invalid_request", "holds a token or key"),
        ({"width": 8192, "height": 8192, "seed": list(range(99))}, "invalid_request", "megapixels"),
        ({"model_path": None}, "gpu", "too large for a CPU"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_loads(worker, tasks, stored_jobs, params, code, words):
    store = stored_jobs("folder")
    store.write("half_000000001.safetensors", b"damaged", "half")
    result = worker.generate(store=store.url, **params)
    assert (result["code"], tasks()) == (code, [])
    assert words in result["error"]


def test_what_cannot_work_is_refused_before_any_download(worker, tasks, gpu, hub):
    stock = {"model_path": None, "config": None}
    assert "other sizes" in worker.generate(loras=lora(), **stock)["error"]
    for control, words in {"a.png": "is not a file", "data:image/png;base64,AAAA": "is not a picture"}.items():
        result = worker.generate(model="qwen_image_edit", prompts=[{"prompt": "a", "ctrl_img": control}], **stock)
        assert words in result["error"]
    assert not {"weights", "starting"} & {update["phase"] for update in worker.updates}


def test_the_operators_guards_hold(worker, tasks, stored_jobs, model_site, monkeypatch, tmp_path):
    store = stored_jobs("folder")
    link = model_site.share(Path(lora()).read_bytes())
    assert worker.generate(loras=link)["finished"]
    monkeypatch.delenv("LORAPOD_ALLOW_PRIVATE_URLS")
    assert "private" in worker.generate(loras=link)["error"]

    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", os.pathsep.join([str(TOY), store.url]))
    outside = [{"loras": lora()}, {"output_path": "out"}, {"store": "out"}, {"name": "finished", "store": store.url}]
    for params in outside:  # the job's stored weights are outside too
        assert "LORAPOD_ALLOWED_ROOTS" in worker.generate(**params)["error"]

    monkeypatch.setenv("LORAPOD_PARAM_STORE", store.url)
    monkeypatch.setenv("LORAPOD_PARAM_MODEL_PATH", str(TOY))
    monkeypatch.setenv("LORAPOD_PARAM_STEPS", "5")
    assert worker.generate(name="finished", store="elsewhere")["store"] == store.url
    assert not (tmp_path / "out").exists()


def test_the_operators_guards_hold_for_a_job_that_is_sent_along(worker, tasks, model_site, monkeypatch, tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    file = str(Path(lora("inside")).rename(allowed / "inside.safetensors"))
    link = model_site.share(Path(file).read_bytes())
    outside = str(weights.model_folder(tmp_path / "outside", "flux_dev"))
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", os.pathsep.join([str(TOY), str(allowed)]))
    monkeypatch.delenv("LORAPOD_ALLOW_PRIVATE_URLS")

    def send(save=file, trigger_word="ohwx", **base):
        settings = json.loads(toy_job_files(steps=[1])["result.json"])["settings"]
        settings["process"]["model"] |= base
        settings["process"]["trigger_word"] = trigger_word
        entry = {"name": "n", "job": {"settings": settings, "saves": {"1": {"transformer": save}}}}
        params = {"loras": [entry], "prompts": ["[trigger] and [trigger]"], "output_path": str(allowed)}
        return worker.send({"action": "generate", "params": params})

    for base in ({"name_or_path": outside}, {"extras_name_or_path": outside}, {"model_paths": {"vae": outside}}):
        assert "LORAPOD_ALLOWED_ROOTS" in send(**base)["error"]
    assert "LORAPOD_ALLOWED_ROOTS" in send(lora())["error"]
    assert "private" in send(link)["error"]
    assert "holds a token or key" in send(trigger_word="hf_" + "a" * 34)["error"]
    assert "Shorten it" in send(trigger_word="a" * 9000)["error"]
    monkeypatch.setenv("LORAPOD_PARAM_MODEL", "zimage")
    assert "was trained on flux_dev" in send()["error"]
    assert tasks() == []

    monkeypatch.delenv("LORAPOD_PARAM_MODEL")
    monkeypatch.setenv("LORAPOD_PARAM_MODEL_PATH", str(TOY))
    assert send(name_or_path=outside, model_paths={"vae": outside})["finished"]
    assert all(Path(path).is_relative_to(TOY) for path in tasks()[0]["base"]["weights"].values())


@pytest.mark.parametrize("distilled", [True, False])
@pytest.mark.long_but("True")
def test_weights_are_downloaded_once_with_only_the_transformer_that_is_used(worker, tasks, gpu, on_gpu, hub, distilled):
    model = MODELS["krea2"]
    for repo in (model.repo, model.distilled.repo):
        weights.model_folder(hub.repo(repo), model.key)
        (hub.repo(repo) / "model_index.json").write_text("{}")
    params = {"model": model.key, "model_path": None, "config": None, "distilled": distilled}

    first = worker.generate(**params)
    requests_so_far = list(hub.requests)
    second = worker.generate(**params)

    assert (first["distilled"], first["finished"], second["was_loaded"]) == (distilled, True, True)
    transformers = [path for path in hub.requests if "/transformer/" in path and path.endswith(".safetensors")]
    repos = {path.partition("/resolve/")[0].strip("/") for path in transformers}
    assert repos == {model.distilled.repo if distilled else model.repo}
    assert hub.requests == requests_so_far


def test_a_deployed_worker_needs_a_private_store_and_keeps_no_files(worker, tasks, make_store, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "unused")
    monkeypatch.setenv("LORAPOD_STANDBY", "0")
    assert "has no store" in worker.generate()["error"]
    assert "own disk" in worker.generate(output_path="out")["error"]
    store = make_store("s3")
    others = tmp_path / "workspace" / ".lorapod" / "scratch" / "a.safetensors"
    assert "keeps for other jobs" in worker.generate(store=store.url, loras=str(others))["error"]

    store.write("resume/input-0123456789abcdef-mine.safetensors", Path(lora()).read_bytes(), SHARED_NAME)
    result = worker.generate(store=store.url, loras="store://resume/input-0123456789abcdef-mine.safetensors")
    (image,) = result["images"]
    assert (image["path"], image["loras"][0]["name"]) == (f"{store.url}/{SHARED_NAME}/{image['file']}", "mine")
    assert store.read(result["sheet"]["file"], SHARED_NAME)
    assert workspace_files() == []

    store.make_public()
    monkeypatch.setattr(kept_store, "RECHECK_SECONDS", 0)
    assert "Anyone can read" in worker.generate(store=store.url)["error"]
    assert len(tasks()) == 1


def test_an_edit_follows_the_aspect_of_its_control(worker, tasks, model_site, tmp_path):
    content = photo(tmp_path / "wide.png", (300, 200)).read_bytes()
    controls = ["wide.png", f"data:image/png;base64,{base64.b64encode(content).decode()}", model_site.share(content)]
    prompts = [{"prompt": "a", "ctrl_img": control} for control in controls]
    model = str(weights.model_folder(tmp_path / "edit", "qwen_image_edit"))
    result = worker.generate(model="qwen_image_edit", model_path=model, prompts=prompts, width=None, height=None)
    assert [Image.open(image["path"]).size for image in result["images"]] == [(1248, 832)] * 3


@pytest.mark.parametrize("how", ["deadline", "cost_cap", "terminated", "cancel"])
def test_a_stop_keeps_the_pictures_so_far(worker, tasks, monkeypatch, how):
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "3600")
    signal.signal(signal.SIGTERM, lambda *_: None)
    real_seconds_left = Deadline.seconds_left

    def stop(update):
        if update["images_done"] != 1 or update["phase"] != "generating":
            return
        if how == "cancel":
            running.cancel()
        elif how == "terminated":
            signal.raise_signal(signal.SIGTERM)
        else:  # The clock jumps to half a second before the limit.
            monkeypatch.setattr(Deadline, "seconds_left", lambda self: min(0.5, real_seconds_left(self)))

    worker.on_progress = stop
    limits = {"deadline": {"max_seconds": 500}, "cost_cap": {"max_cost_usd": 500}}.get(how, {})
    running = worker.runner.get_loop().create_task(worker.handle(worker.request(prompts=["a", HANGS], **limits)))
    worker.runner.run(asyncio.wait([running]))

    (path,) = Path("workspace/output", SHARED_NAME).glob("*/result.json")
    result = json.loads(path.read_text())
    assert (result["finished"], result["stop_reason"]) == (False, "terminated" if how == "cancel" else how)
    assert ([image["prompt"] for image in result["images"]], result["images_total"]) == (["a"], 2)
    assert Path(result["sheet"]["path"]).is_file()
    assert running.cancelled() if how == "cancel" else running.result()["images"] == result["images"]
    assert not alive(tasks()[0]["pid"])


def test_a_picture_is_uploaded_while_the_next_is_generated(worker, tasks, make_store):
    store = make_store("s3")
    waits = {"prompt": "b", "neg": "while not Path('go').exists(): time.sleep(0.01)"}

    async def run():
        running = asyncio.create_task(worker.handle(worker.request(store=store.url, prompts=["a", waits])))
        await asyncio.to_thread(eventually, lambda: any(key.endswith(".png") for key in store.versions(SHARED_NAME)))
        Path("go").touch()
        return await running

    assert worker.runner.run(run())["finished"]


def test_a_failure_keeps_the_pictures_so_far(worker, tasks):
    result = worker.generate(prompts=["a", {"prompt": "b", "neg": "fail('gpu')"}])
    (path,) = Path("workspace/output", SHARED_NAME).absolute().glob("*/result.json")
    assert result["error"] == f"It broke. 1 picture so far can be found in {path.parent}."
    stored = json.loads(path.read_text())
    assert (stored["code"], len(stored["images"])) == ("gpu", 1)


@pytest.fixture
def on_gpu(gpu, tmp_path, monkeypatch):
    """The params for a full-sized model on the mocked H100."""
    monkeypatch.setattr("lorapod.hardware.nvml.torch_cuda_version", lambda: (12, 0))
    return {"model_path": str(weights.model_folder(tmp_path / "flux", "flux_dev")), "config": None}


def test_running_out_of_memory_goes_on_with_a_leaner_plan_and_keeps_that(worker, tasks, on_gpu):
    once = "if not Path('failed').exists(): Path('failed').touch(); fail('out_of_memory', 'gpu_out_of_memory')"
    result = worker.generate(prompts=["a", {"prompt": "b", "neg": once}], **on_gpu)
    first, second = tasks()
    assert ([image["prompt"] for image in result["images"]], len(second["pictures"])) == (["a", "b"], 1)
    peaks = [max(task["base"]["plan"]["estimated_peak_bytes"].values()) for task in (first, second)]
    assert peaks[1] < peaks[0]
    assert worker.generate(**on_gpu)["was_loaded"]


def test_the_model_stays_loaded_until_another_action_needs_the_gpu(worker, tasks, gpu, on_gpu):
    gpu.free = lambda: (9 if any(alive(task["pid"]) for task in tasks()) else 79) * GIB
    assert worker.loaded is None
    for other in ({"action": "cleanup"}, {"action": "plan", "model": "flux_dev"}, {"action": "train"}):
        assert "refresh_worker" not in worker.generate(**on_gpu)
        assert worker.send({"action": "plan", "model": "flux_dev", "params": {"gpu": "H100"}})["quote"]
        quote = worker.generate(action="plan", seed=[1, 2], **on_gpu)
        assert (quote["pictures"], quote["was_loaded"], quote["quote"]["parts"]["loading"]) == (2, True, 0)
        assert worker.loaded == {"model": "flux_dev", "device": "cuda:0", "dtype": "bf16", "qtype": None}
        worker.send(other)
        assert (worker.loaded, alive(tasks()[-1]["pid"])) == (None, False)


def test_vram_that_an_unloaded_model_leaves_behind_is_a_leak(worker, tasks, gpu, on_gpu, monkeypatch):
    monkeypatch.setattr("lorapod.hardware.nvml.RELEASE_SECONDS", 0)
    gpu.free = lambda: (40 if tasks() else 79) * GIB
    assert "refresh_worker" not in worker.generate(**on_gpu)
    assert worker.send({"action": "cleanup"})["refresh_worker"]


def test_plan_quotes_a_request_for_another_gpu_and_writes_nothing(worker):
    result = worker.generate(action="plan", model="krea2", model_path=None, config=None, gpu="H100", max_seconds=5)
    assert (result["distilled"], result["plan"]["qtype"]) == (True, None)
    assert result["quote"]["seconds"] == pytest.approx(sum(result["quote"]["parts"].values()), abs=0.5)
    assert result["quote"]["usd"] > 0
    assert "above max_seconds" in result["warnings"][0]
    assert not Path("workspace").exists()
