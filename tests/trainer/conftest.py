import contextlib
import functools
import itertools
from types import SimpleNamespace

import pytest

from lorapod.config.request import Params
from lorapod.config.schema import JobFile
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.models import MODELS
from lorapod_trainer.job import obtain_weights, plan_job, resolve_job, with_recovery
from lorapod_trainer.run.build import build_parts
from lorapod_trainer.run.main import find_start, run_job
from lorapod_trainer.runtime.reporter import Reporter
from tests.support.intake import prepared
from tests.support.media import photos

_SECTIONS = ("network", "train", "save", "sample", "model")


@pytest.fixture
def make_job(tiny, tmp_path):
    """A small job on a tiny model, from the model's real preset. Takes params, and job-file sections."""
    names = (f"job{n}" for n in itertools.count())
    written = functools.cache(photos)  # once, as other processes may be reading them

    def make(key="flux_dev", dataset=None, **params):
        model, config = MODELS[key], {section: params.pop(section, {}) for section in _SECTIONS}
        config["datasets"] = dataset if isinstance(dataset, list) else [dataset or {}]
        config["device"], config["num_processes"] = params.pop("device", "cpu"), params.pop("num_processes", None)
        config["train"] = {"dtype": "fp32", **config["train"]}
        config["sample"] = {"sample_steps": 2, **config["sample"]}
        config["model"] = {"assistant_lora_path": "", "model_kwargs": {"match_target_res": True}, **config["model"]}
        if "dataset_path" not in params:
            params["dataset_path"] = str(written(tmp_path / "photos"))
            if model.max_controls:
                folders = [written(tmp_path / f"before{n}", first=n + 1) for n in range(model.max_controls)]
                params["control_path"] = [str(folder) for folder in folders]
        defaults = {"model_path": str(tiny(key)), "resolution": 64, "steps": 4, "lora_rank": 4, "sample_prompts": []}
        params = Params.model_validate(defaults | params | {"config": config})
        process = prepared(model, params).process
        return resolve_job(Settings.from_env(), JobFile(name=params.name or next(names), processes=[process]), process)

    return make


@pytest.fixture
def load(make_job):
    """The loop's parts for such a job, before the first step."""
    with contextlib.ExitStack() as stack:

        def load(*args, **params):
            job, seen = make_job(*args, **params), []
            settings, reporter = Settings.from_env(), Reporter(seen.append)
            job = obtain_weights(settings, job)
            fit = plan_job(settings, job)
            job = with_recovery(settings, job, fit.plan)
            parts = stack.enter_context(build_parts(settings, job, find_start(job, fit, reporter), reporter))
            denoiser = parts.stepper.denoiser
            return SimpleNamespace(job=job, denoiser=denoiser, family=denoiser.family, events=seen, **vars(parts))

        yield load


@pytest.fixture
def run(make_job):
    """Such a job, trained to its end in this process."""

    def run(*args, on_event=lambda event: None, **params):
        job, seen = make_job(*args, **params), []
        finished = run_job(Settings.from_env(), job, Reporter(lambda event: (seen.append(event), on_event(event))[0]))
        warnings = [event.message for event in seen if isinstance(event, events.Warned)]
        return SimpleNamespace(job=job, outputs=job.outputs, finished=finished, events=seen, warnings=warnings)

    return run
