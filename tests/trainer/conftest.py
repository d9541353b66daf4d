import contextlib
import itertools
from types import SimpleNamespace

import pytest

from lorapod.config.request import Params
from lorapod.config.schema import JobFile
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.models import MODELS
from lorapod.run_state import scratch
from lorapod_trainer.job import obtain_weights, plan_job, resolve_job, with_recovery
from lorapod_trainer.run.build import build_parts
from lorapod_trainer.run.main import find_start, run_job
from lorapod_trainer.runtime.reporter import Reporter
from tests.support.intake import prepared
from tests.support.media import moving_clips, photos

_SECTIONS = ("network", "train", "save", "sample", "model")


def _encoder_cache_folder():
    with scratch.encoder_cache(Settings.from_env()) as folder:
        return folder


def _with_short_prompts(key, model_folder, shared_folder):
    from tests.support.tiny import copy_with_short_prompts

    folder = shared_folder / model_folder.name
    if not folder.exists():
        copy_with_short_prompts(key, model_folder, folder)
    return folder


def _shared_photos(first, shared_folder):
    folder = shared_folder / f"photos{first}"
    if not folder.exists():
        photos(folder, first=first)
    return str(folder)


def _shared_clips(shared_folder):
    folder = shared_folder / "clips"
    if not folder.exists():
        moving_clips(folder)
    return str(folder)


@pytest.fixture
def make_job(request, tiny, tmp_path_factory):
    """Make a small job on a tiny model, from the model's real preset. It takes params and job-file sections.

    Two things save time on the CPU. Prompts have few tokens, unless `full_prompts` asks for as many as the real model
    has. And the tests share one encoder cache, unless they use the fixture `own_encoder_cache`.

    `controls` counts the control folders. By default only a model that needs controls gets any.
    """
    names = (f"job{number}" for number in itertools.count())
    shared_folder = tmp_path_factory.getbasetemp() / "shared"
    is_on_gpu = "gpu" in request.keywords
    if not is_on_gpu:
        shared_cache = shared_folder / "encoded"
        shared_cache.mkdir(parents=True, exist_ok=True)
        link = _encoder_cache_folder()
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shared_cache)

    def make_job(key="flux_dev", dataset=None, full_prompts=is_on_gpu, controls=None, **params):
        model = MODELS[key]
        config = {section: params.pop(section, {}) for section in _SECTIONS}
        config["datasets"] = dataset if isinstance(dataset, list) else [dataset or {}]
        config["device"] = params.pop("device", "cpu")
        config["num_processes"] = params.pop("num_processes", None)
        config["train"] = {"dtype": "fp32", **config["train"]}
        config["sample"] = {"sample_steps": 2, **config["sample"]}
        config["model"] = {"assistant_lora_path": "", "model_kwargs": {"match_target_res": True}, **config["model"]}
        if model.starts_from_picture:
            params = {"dataset_path": _shared_clips(shared_folder), "num_frames": 5} | params
        if "dataset_path" not in params:
            params["dataset_path"] = _shared_photos(0, shared_folder)
            if controls is None:
                controls = model.max_controls if model.needs_controls else 0
            if controls:
                params["control_path"] = [_shared_photos(slot, shared_folder) for slot in range(1, controls + 1)]
        model_folder = tiny(key) if full_prompts else _with_short_prompts(key, tiny(key), shared_folder)
        defaults = {"model_path": str(model_folder), "resolution": 64, "steps": 4, "lora_rank": 4, "sample_prompts": []}
        params = Params.model_validate(defaults | params | {"config": config})
        process = prepared(model, params).process
        return resolve_job(Settings.from_env(), JobFile(name=params.name or next(names), processes=[process]), process)

    return make_job


@pytest.fixture
def own_encoder_cache(make_job):
    """Give the test's jobs an empty encoder cache that no other test uses, and return its folder."""
    folder = _encoder_cache_folder()
    folder.unlink()
    return folder


@pytest.fixture
def load(make_job):
    """Make a job as `make_job` does, and return the loop's parts before the first step."""
    with contextlib.ExitStack() as stack:

        def load(*args, **params):
            settings = Settings.from_env()
            reported = []
            reporter = Reporter(reported.append)
            job = obtain_weights(settings, make_job(*args, **params))
            planned = plan_job(settings, job)
            job = with_recovery(settings, job, planned.plan)
            parts = stack.enter_context(build_parts(settings, job, find_start(job, planned, reporter), reporter))
            denoiser = parts.stepper.denoiser
            return SimpleNamespace(job=job, denoiser=denoiser, family=denoiser.family, events=reported, **vars(parts))

        yield load


@pytest.fixture
def run(make_job):
    """Make a job as `make_job` does, and train it in this process."""

    def run(*args, on_event=lambda event: None, **params):
        job = make_job(*args, **params)
        reported = []

        def emit(event):
            reported.append(event)
            on_event(event)

        finished = run_job(Settings.from_env(), job, Reporter(emit))
        warnings = [event.message for event in reported if isinstance(event, events.Warned)]
        return SimpleNamespace(job=job, outputs=job.outputs, finished=finished, events=reported, warnings=warnings)

    return run
