"""The job function around a stand-in for a user's ostris/ai-toolkit checkout."""

import asyncio
import json
import sys
from pathlib import Path

import pynvml
import pytest
from PIL import Image

import lorapod.hardware.nvml
import rp_handler
from lorapod.worker import startup
from lorapod.worker.dispatch import Worker
from tests.support import eventually, nvml
from tests.support.handler import send, train, use_upstream
from tests.support.media import moving_clips, photo, photos
from tests.support.nvml import GIB
from tests.support.weights import model_folder

PARAMS = {"dataset_path": "data", "model_path": "model", "name": "n"}
JOB = {"model": "flux_dev", "params": PARAMS}
SAVE_250 = "safetensors.numpy.save_file({'x.lora_B.weight': up}, folder / 'n_000000250.safetensors')"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    photos(tmp_path / "data")
    model_folder(tmp_path / "model", "flux_dev")


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """Give a function that installs the stand-in checkout. Its argument is Python that runs before the last save."""
    return lambda does="": use_upstream(monkeypatch, tmp_path / "checkout", does)


def seen(result):
    """Return what the stand-in recorded of its job file, its files and its environment."""
    return json.loads(Path(result["output_path"], "n", "seen.json").read_text())


def test_a_checkout_gets_only_keys_that_it_knows_and_text_that_stays_text(upstream, gpu, monkeypatch, tmp_path):
    checkout = upstream()
    monkeypatch.setenv("HF_TOKEN", "the-secret-token")
    config = {"model": {"quantize": True}, "train": {"noise_offset": 0.1}}
    result = train(
        **PARAMS, trigger_word="${HF_TOKEN}", sample_prompts=["a --w 1"], seed=7, lora_alpha=4, config=config
    )
    saw = seen(result)
    process = saw["process"]
    assert saw["cwd"] == str(checkout)
    assert saw["seed"] == "7"
    assert saw["gpus"] == "0"
    assert saw["components"] == sorted(path.name for path in (tmp_path / "model").iterdir())
    assert process["trigger_word"] == "${HF_TOKEN}"
    assert saw["files"] == [["000000.png", "000000.txt", "000001.png", "000001.txt"]]
    assert process["sample"]["samples"] == [{"prompt": "a -w 1"}]
    del process["model"]["name_or_path"]
    assert process["model"] == {"arch": "flux", "is_flux": True, "quantize": True, "low_vram": False}
    assert process["train"]["gradient_checkpointing"] is False
    assert process["train"]["noise_offset"] == 0.1
    assert "ignores lora_alpha" in result["warnings"][-1]
    assert not any(b"the-secret-token" in path.read_bytes() for path in (tmp_path / "workspace").rglob("*.yaml"))

    plain = seen(train(**PARAMS))["process"]
    assert "trigger_word" not in plain
    assert "noise_offset" not in plain["train"]
    assert plain["model"]["quantize"] is False


def test_a_checkout_gets_edits_control_and_the_experts_turns_as_it_reads_them(upstream, tmp_path):
    upstream()
    options = PARAMS | {"model_path": str(model_folder(tmp_path / "edit", "qwen_image_edit"))}
    result = train("qwen_image_edit", **options, control_path=str(photos(tmp_path / "before")))
    assert [key for key in seen(result)["process"]["sample"]["samples"][0] if "ctrl" in key] == ["ctrl_img"]
    options = PARAMS | {"model_path": str(model_folder(tmp_path / "wan", "wan22_14b"))}
    assert seen(train("wan22_14b", **options, steps=4))["process"]["train"]["switch_boundary_every"] == 2


def test_a_checkout_gets_a_picture_to_start_a_video_from_and_caches_no_latents(upstream, tmp_path):
    upstream()
    weights = str(model_folder(tmp_path / "i2v", "wan22_14b_i2v"))
    options = PARAMS | {"model_path": weights, "dataset_path": str(moving_clips(tmp_path / "clips")), "num_frames": 5}
    process = seen(train("wan22_14b_i2v", **options, steps=4))["process"]
    assert [sample["ctrl_img"][-4:] for sample in process["sample"]["samples"]] == [".png", ".png"]
    assert not any(key.startswith("cache_latents") for key in process["datasets"][0])


def test_a_crash_after_the_last_save_still_gives_the_lora(upstream):
    upstream("import atexit; atexit.register(os._exit, 3)")
    result = send(JOB)
    assert result["finished"] is True
    assert len(result["loras"]) == 1
    assert "The LoRA is complete, but" in result["warnings"][-1]


def test_a_checkout_gets_a_plain_copy_of_a_messy_dataset(upstream, tmp_path):
    upstream("Path(process['datasets'][0]['folder_path'], '_latent_cache').mkdir()")
    photo(tmp_path / "data" / "3_cat" / "a.BMP", caption="a cat")
    Image.new("RGBA", (64, 64), "red").save(tmp_path / "data" / "clear.png")
    before = sorted((tmp_path / "data").rglob("*"))
    saw = seen(train(**PARAMS, alpha_mask=True, skip_bad_files=True))
    entries = [(entry["num_repeats"], "mask_path" in entry) for entry in saw["process"]["datasets"]]
    assert entries == [(1, True), (3, False)]
    assert saw["files"][1] == ["000000.png", "000000.txt"]
    assert not {"skip_bad_files", "alpha_mask", "manifest"} & saw["process"]["datasets"][0].keys()
    assert sorted((tmp_path / "data").rglob("*")) == before


def test_a_checkouts_own_environment_runs_it(upstream):
    python = upstream() / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nSEED=its-own exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    assert seen(send(JOB))["seed"] == "its-own"


@pytest.mark.parametrize(
    ("does", "code", "message"),
    [
        ("sys.exit('torch.OutOfMemoryError: CUDA out of memory.')", "out_of_memory", "The GPU ran out of memory"),
        ("os.kill(os.getpid(), 9)", "out_of_memory", "killed by the kernel"),
        ("os.write(os.open('/dev/full', os.O_WRONLY), b'x')", "disk_full", "The disk is full"),
        ("up[0, 0] = np.nan", "diverged", "NaN or infinite"),
        ("up[0, 0] = -np.inf", "diverged", "NaN or infinite"),
        ("up *= -0.0", "trainer", "has learned nothing"),
        ("sys.exit(0)", "trainer", "exited with code 0 and no result"),
        ("(folder / 'n.safetensors').write_text('torn'); sys.exit(0)", "trainer", "does not load"),
        ("os.kill(os.getpid(), 15)", "trainer", "was ended by signal 15"),
        ("sys.exit('bad token ' + os.environ['HF_TOKEN'])", "trainer", "Last output: bad token [redacted]"),
        (f"{SAVE_250}; 1 / 0", "trainer", "The save of step 250 is in"),
    ],
)
def test_each_failure_comes_back_as_its_own_cause(upstream, monkeypatch, does, code, message):
    upstream(does)
    monkeypatch.setenv("HF_TOKEN", "the-secret-token")
    result = send(JOB)
    assert result["status"] == "error"
    assert result["code"] == code
    assert result["job_name"] == "n"
    assert message in result["error"]


def test_a_rejected_lora_is_set_aside_and_frees_its_name(upstream, tmp_path):
    upstream("up *= 0")
    assert "earlier-1" in send(JOB)["error"]
    assert [path.parent.name for path in (tmp_path / "workspace").rglob("n.safetensors")] == ["earlier-1"]


def test_an_earlier_lora_never_passes_for_a_new_one(upstream):
    upstream()
    results = [train(**PARAMS, steps=steps) for steps in (5, 9, 9)]
    assert [result["resumed_from_step"] for result in results] == [0, 5, 9]
    assert [result["replayed"] for result in results] == [False, False, True]
    assert [sample["prompt"] for sample in train(**PARAMS, steps=9, sample_prompts=["new"])["samples"]] == ["new"] * 2
    upstream("sys.exit(0)")
    assert "exited with code 0 and no result" in train(**PARAMS, steps=20)["error"]


def test_a_broken_driver_is_not_taken_for_no_gpu_and_a_mig_slice_works(upstream, gpu, monkeypatch):
    def fail(code):
        raise pynvml.NVMLError(code)

    upstream()
    gpu.slices = {0: nvml.mig_slice(gpu, "3g.40gb", gib=39.5)}
    assert send(JOB)["plan"]["device"] == "cuda:0"
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert send(JOB)["code"] == "gpu"
    assert send({"action": "status"})["environment"]["gpu"] == {"available": False}


def test_thousands_of_previews_make_a_small_result(upstream):
    upstream("for n in range(1, 2000): (folder / 'samples' / f'1__{n:09d}_0.jpg').touch()")
    result = train(**PARAMS, sample_prompts=["x" * 9000])
    assert result["samples"][0]["step"] == 0
    assert result["samples"][-1]["step"] == 2000
    assert len(json.dumps(result)) < 100_000


def test_the_cpu_is_never_used_in_silence(upstream):
    upstream()
    result = send(JOB)
    assert result["plan"]["device"] == "cpu"
    assert "trains on the CPU" in result["warnings"][0]
    assert train(**PARAMS, config={"device": "cuda:0"})["code"] == "gpu"


@pytest.mark.parametrize(
    ("fault", "message"), [({"capability": (7, 5)}, "no native bf16"), ({"cuda": 11080}, "driver of the")]
)
def test_an_unusable_gpu_is_named_before_the_weights_are_sought(gpu, fault, message, monkeypatch):
    monkeypatch.setattr(lorapod.hardware.nvml, "torch_cuda_version", lambda: (13, 0))
    vars(gpu).update(fault)
    result = train(dataset_path="data")
    assert result["code"] == "gpu"
    assert message in result["error"]


def test_torchs_cuda_version_is_read_without_importing_it():
    import torch

    assert lorapod.hardware.nvml.torch_cuda_version() == (
        tuple(map(int, torch.version.cuda.split("."))) if torch.version.cuda else None
    )


def test_places_that_cannot_be_used(upstream, monkeypatch, tmp_path):
    assert "output_path" in train(**PARAMS, output_path="data/0.png")["error"]
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(tmp_path))
    assert "has no run.py" in send(JOB)["error"]


def test_the_next_job_starts_only_once_the_vram_is_back(upstream, gpu, tmp_path):
    """Here the driver needs five polls to take back a dead trainer's memory."""
    upstream(f"held = Path('{tmp_path}/held'); assert not held.exists(); held.write_text('5')")

    def free():
        held = tmp_path / "held"
        if not held.exists():
            return 79 * GIB
        polls = int(held.read_text()) - 1
        if polls:
            held.write_text(str(polls))
        else:
            held.unlink()
        return 10 * GIB

    async def both():
        worker = Worker(rp_handler.ACTIONS)
        return await asyncio.gather(*(worker.handle({"id": "1", "input": JOB}) for _ in range(2)))

    gpu.free = free
    assert [(r["status"], "refresh_worker" in r) for r in asyncio.run(both())] == [("success", False)] * 2


@pytest.mark.parametrize("cancelled", [False, True])
def test_vram_that_never_returns_replaces_the_worker(upstream, gpu, monkeypatch, tmp_path, cancelled):
    upstream(f"Path('{tmp_path}/held').touch(); import time; time.sleep({600 if cancelled else 0})")
    monkeypatch.setattr(lorapod.hardware.nvml, "RELEASE_SECONDS", 0)
    gpu.free = lambda: (10 if (tmp_path / "held").exists() else 79) * GIB
    worker = Worker(rp_handler.ACTIONS)

    async def cancel():
        task = asyncio.create_task(worker.handle({"id": "1", "input": JOB}))
        await asyncio.to_thread(eventually, (tmp_path / "held").exists)
        task.cancel()
        await asyncio.wait([task])

    if cancelled:
        asyncio.run(cancel())
    else:
        assert {"status": "success", "refresh_worker": True}.items() <= send(JOB, worker=worker).items()
    assert {"code": "gpu", "refresh_worker": True}.items() <= send(JOB, worker=worker).items()


def test_our_fitness_checks(gpu, monkeypatch, tmp_path):
    startup.gpu_is_free()
    startup.workspace_is_writable()
    gpu.free = lambda: GIB
    with pytest.raises(RuntimeError, match=r"Only 1\.0 GiB"):
        startup.gpu_is_free()
    monkeypatch.setenv("LORAPOD_WORKSPACE", str(tmp_path / "data" / "0.png"))
    with pytest.raises(RuntimeError, match="Set LORAPOD_WORKSPACE"):
        startup.workspace_is_writable()
