"""Every pair of features, through the real worker and trainer."""

import contextlib
import functools
import itertools
import json
import math
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from lorapod.config.request import Params
from lorapod.config.schema import JobFile
from lorapod.core.settings import Settings
from lorapod.formats.metrics import read_metrics
from lorapod.models import MODELS
from lorapod_trainer.job import resolve_job
from lorapod_trainer.run.main import run_job
from lorapod_trainer.runtime.devices import DTYPES
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.transforms.schemes import scheme_of
from tests.stress.rows import DECLINED, OFF, ROWS, VALUES, WAN
from tests.support.families import reference_for
from tests.support.handler import send
from tests.support.intake import prepared
from tests.support.media import clip, photos

STEPS, BREAK = 6, 3  # which is in the middle of an accumulation, and of an expert's turn
ITEMS = 4


def pairs_in(features):
    return {frozenset(pair) for pair in itertools.combinations(features, 2) if pair[0][0] != pair[1][0]}


def test_the_rows_hold_every_pair_but_the_declined_ones():
    every = pairs_in([(name, value) for name, values in VALUES.items() for value in values])
    declined = {frozenset([("processes", "sharded"), other]) for other in DECLINED}
    assert set().union(*(pairs_in(row._asdict().items()) for row in ROWS)) == every - declined
    assert {MODELS[key].family for key in VALUES["model"]} == {model.family for model in MODELS.values()}


@pytest.fixture
def params_of(tiny, tmp_path):
    data = tmp_path / "data"
    (data / "masks").mkdir(parents=True)
    photos(data / "pictures", ITEMS)
    photos(data / "before", ITEMS, first=1, captions=False)
    left_half = Image.new("L", (64, 64))
    left_half.paste(255, (0, 0, 32, 64))
    for n in range(ITEMS):
        left_half.save(data / "masks" / f"{n}.png")
        still = np.asarray(Image.open(data / "pictures" / f"{n}.png"))
        clip(data / "clips" / f"{n}.mp4", grey=lambda frame, still=still: np.roll(still, frame, axis=1))
        shutil.copy(data / "pictures" / f"{n}.txt", data / "clips")

    def params_of(row):
        model = {
            "quantize": bool(row.qtype),
            "qtype": row.qtype,
            "layer_offloading": row.offload,
            "low_vram": row.offload and row.model == WAN,
            "compile": row.compile,
            "shard": row.processes == "sharded",
            "model_kwargs": {"match_target_res": True},
        }
        if MODELS[row.model].distilled:
            model["distilled_name_or_path"] = str(tiny(row.model))
        train = {
            "dtype": row.dtype,
            "gradient_checkpointing": row.checkpointing,
            "gradient_accumulation": 2 if row.accumulation == "passes" else 1,
            "gradient_accumulation_steps": 2 if row.accumulation == "steps" else 1,
            "ema_config": {"use_ema": row.ema, "ema_decay": 0.5},
            "switch_boundary_every": 2,
            # Adam with a large epsilon follows the gradient's size, so that a wrong factor would show.
            "optimizer_params": {"eps": 1},
            "max_grad_norm": 0,
        }
        config = {"device": "cpu", "num_processes": 1 if row.processes == "one" else 2, "model": model, "train": train}
        return {
            "name": "n",
            "seed": 7,
            "model_path": str(tiny(row.model)),
            "dataset_path": str(data / ("clips" if row.model == WAN else "pictures")),
            "num_frames": 5 if row.model == WAN else 1,
            "control_path": str(data / "before") if MODELS[row.model].max_controls else None,
            "mask_path": str(data / "masks") if row.masks else None,
            "resolution": 64,
            "steps": STEPS,
            "save_every": BREAK,
            "batch_size": row.batch_size,
            "learning_rate": 0.1,
            "lora_rank": 4,
            "validation": row.validation and {"holdout": 1, "every": 2, "patience": 0},
            "sample_prompts": ["a cat"],
            "sample_every": BREAK,
            "config": config | {"save": {"dtype": "fp32"}, "sample": {"sample_steps": 2}},
        }

    return params_of


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    """Gives the address of watched.py. It is started from within a test, so as to get a test's environment."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def address():
            path = str(tmp_path_factory.mktemp("trainers") / "s")
            with socket.create_server(path, family=socket.AF_UNIX) as listener:
                command = [sys.executable, Path(__file__).with_name("watched.py"), str(listener.fileno())]
                server = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=Path(path).parent)
            stack.callback(stack.enter_context(server).kill)
            return path

        yield address


@pytest.fixture
def attempt(tmp_path, monkeypatch, trainers):
    """A job on a new worker with an empty disk. Gives its result, and each process's notes on its steps."""
    (tmp_path / "watched" / "lorapod_trainer").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("forked_run.py"), tmp_path / "watched" / "run.py")
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(tmp_path / "watched"))
    monkeypatch.setenv("LORAPOD_STANDBY", "0")
    monkeypatch.setenv("TRAINERS", trainers())
    numbers = itertools.count()

    def attempt(model, params, breaks_after=None):
        (notes := tmp_path / f"notes{next(numbers)}").mkdir()
        monkeypatch.setenv("WATCHED", str(notes))
        monkeypatch.setenv("BREAKS_AFTER", str(breaks_after))
        monkeypatch.setenv("LORAPOD_WORKSPACE", f"{notes}-disk")
        result = send({"model": model, "params": params})
        return result, [list(map(json.loads, path.read_text().splitlines())) for path in sorted(notes.iterdir())]

    return attempt


def expected_notes(row):
    processes = 1 if row.processes == "one" else 2
    common = {
        "schemes": [repr(scheme_of(row.qtype))] if row.qtype else [],
        "sharded": row.processes == "sharded",
        "dtype": str(DTYPES[row.dtype]),
        "items": [math.ceil(row.batch_size / processes)] * (2 if row.accumulation == "passes" else 1),
        "masked": row.masks,
        "checkpointed": row.checkpointing,
        "streamed": row.offload,
        "compiled": row.compile,
    }
    steps = range(1 + BREAK * row.resume, 1 + STEPS)
    return [[common | {"step": n, "updated": row.accumulation != "steps" or n % 2 == 0} for n in steps]] * processes


def trained_plainly(row, params_of):
    """In this process, with none of the features that should leave a LoRA as it is."""
    plain = row._replace(processes="one", checkpointing=OFF, offload=OFF, compile=OFF)
    params = Params.model_validate(params_of(plain) | {"sample_prompts": [], "output_path": "plain"})
    process = prepared(MODELS[row.model], params).process
    job = resolve_job(Settings.from_env(), JobFile(name="n", processes=[process]), process)
    assert run_job(Settings.from_env(), job, Reporter(lambda event: None))
    return job.outputs


def joined(data, part):
    return torch.cat([tensor.flatten() for key, tensor in sorted(safetensors.torch.load(data).items()) if part(key)])


def ups(data):
    return joined(data, lambda key: "lora_B" in key)


def assert_the_stock_pipeline_loads(folder, model, files):
    pipeline = reference_for(model).load_pipeline(folder)
    for index, (expert, data) in enumerate(zip(model.experts, files, strict=True)):
        pipeline.load_lora_weights(safetensors.torch.load(data), **({"load_into_transformer_2": True} if index else {}))
        loaded = [weight for name, weight in getattr(pipeline, expert.component).named_parameters() if "lora_B" in name]
        assert torch.equal(torch.cat([weight.flatten() for weight in loaded]).sort().values, ups(data).sort().values)
        assert ups(data).any()


@pytest.mark.long
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_row_trains_with_each_of_its_features_on(row, params_of, attempt, make_store, tiny):
    model, store = MODELS[row.model], make_store(row.store)
    params = params_of(row) | {"store": store.url}
    if row.resume:
        broken, _ = attempt(row.model, params, breaks_after=BREAK)
        assert (broken.get("code"), store.checkpoints()) == ("gpu", [BREAK]), broken
    result, notes = attempt(row.model, params)
    assert (result.get("finished"), result.get("resumed_from_step")) == (True, BREAK * row.resume), result
    assert notes == expected_notes(row)
    assert [warning for warning in result["warnings"] if "failed" in warning or "not used" in warning] == []
    stored = store.files()
    assert {0, BREAK, STEPS} <= {sample["step"] for sample in result["samples"] if sample["file"] in stored}
    assert_the_stock_pipeline_loads(tiny(row.model), model, [stored[lora["file"]] for lora in result["loras"]])

    last = [lora["file"] for lora in result["last_loras"] or result["loras"]]
    saved, checkpoint = torch.cat([ups(stored[file]) for file in last]), stored[f"resume/{STEPS:09d}.checkpoint"]
    raw = joined(checkpoint, lambda key: key.startswith("weights/") and key.endswith(".up"))
    assert (saved.norm() < 0.95 * raw.norm()) == row.ema  # an average lags behind weights that grow from zero
    curves = read_metrics(stored["metrics.jsonl"])
    assert ("validation_loss" in curves, "best_step" in result["loss"]) == (row.validation, row.validation)

    plain, tolerance = trained_plainly(row, params_of), {"fp32": 1e-3, "bf16": 3e-2}[row.dtype]
    for file in last:
        expected = ups((plain.folder / file).read_bytes())
        assert (ups(stored[file]) - expected).norm() < tolerance * expected.norm()
    assert {name: dict(curve) for name, curve in curves.items()} == {
        name: pytest.approx(dict(curve), rel=tolerance / 10)
        for name, curve in read_metrics(plain.metrics.read_bytes()).items()
    }

    if row.resume:
        unbroken, _ = attempt(row.model, params_of(row))
        for kind in ("loras", "last_loras"):
            assert [stored[lora["file"]] for lora in result[kind]] == [
                Path(lora["path"]).read_bytes() for lora in unbroken[kind]
            ]


@pytest.mark.parametrize(("name", "value"), DECLINED)
def test_a_declined_pair_is_named_with_its_reason_before_training(params_of, name, value):
    row = next(row for row in ROWS if row.processes == "sharded")._replace(**{name: value})
    result = send({"action": "plan", "model": row.model, "params": params_of(row)})
    plan = result["plan"]
    assert (plan["sharded"], plan["processes"]) == (False, 2)
    assert (plan["qtype"], plan["offloaded_blocks"] > 0) == (row.qtype, row.offload)
    (reason,) = (warning for warning in result["warnings"] if "model.shard is not used" in warning)
    assert "neither quantised nor offloaded" in reason
