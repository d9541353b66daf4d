"""Variations on the demo's job, trained in this process."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from lorapod.config.request import Params
from lorapod.config.schema import JobFile, ProcessConfig
from lorapod.core.settings import BUNDLED, Settings
from lorapod.demo import MODEL
from lorapod.demo.drawings import (
    BACKGROUNDS,
    REGULARISATION_SCENES,
    SIDE,
    TOADSTOOL,
    TRAINING_SCENES,
    Scene,
    scenes,
    write_dataset,
)
from lorapod.formats import events
from lorapod.formats.metrics import read_metrics
from lorapod.models import MODELS
from lorapod.preflight.dataset import fetch_and_scan
from lorapod.preflight.validate import check_request, with_datasets
from lorapod.worker.context import Context
from lorapod.worker.train.progress import JobProgress
from lorapod_trainer.families import flux, patches
from lorapod_trainer.job import TrainerJob, resolve_job
from lorapod_trainer.run.main import run_job
from lorapod_trainer.runtime.reporter import Reporter

DEMO = json.loads((BUNDLED / "test_input.json").read_text())["input"]["params"]
LONG_RUN = 3000
_MASKED_BOX = (0, 0, 16, 16)
_STAMP_BOX = (3, 3, 13, 13)
_STAMP_CENTRE = (4, 4, 12, 12)
_STAMP_COLOUR = (250, 220, 40)


@dataclass(frozen=True, kw_only=True)
class TrainedJob:
    job: TrainerJob
    best_lora: Path
    last_lora: Path
    saved: events.Saved
    probe_losses: list[float]
    timings: dict[str, float]


def train(
    folder: Path,
    name: str,
    *,
    config: dict[str, Any] | None = None,
    dataset: dict[str, Any] | None = None,
    regularised: bool = True,
    change: Callable[[ProcessConfig], ProcessConfig] = lambda process: process,
    **params: Any,
) -> TrainedJob:
    """Train the demo's job with some changes.

    `config` has sections of the job file, `dataset` has keys of the concept's dataset, and `params` are a request's.
    `change` gets the job as the worker has prepared it, with its default previews.
    """
    own_params = {
        "model_path": str(MODEL),
        "output_path": str(folder),
        "dataset_path": str(write_dataset(folder / "pictures", TRAINING_SCENES)),
        "sample_prompts": [],
        "config": _job_sections(folder, config or {}, dataset or {}, regularised=regularised),
    }
    # Each job has its own workspace. A shared encoder cache would mix correct and deliberately wrong latents.
    settings = replace(Settings.from_env(), workspace=folder / f"{name}-workspace")
    context = Context(settings=settings, job_id=name)
    checked = check_request(settings, MODELS["flux_dev"], Params(**DEMO | own_params | params), name, context.redactor)
    fetched = asyncio.run(fetch_and_scan(checked, folder / "fetched", settings, context.stop))
    process = change(with_datasets(settings, checked, *fetched).process)
    progress = JobProgress(name, lambda _: None, 0)
    job = resolve_job(settings, JobFile(name=name, processes=[process]), process)
    run_job(settings, job, Reporter(progress.add))

    assert progress.saved is not None
    expert = job.model.experts[0]
    timings = progress.timings()
    del timings["store"]  # this first phase is timed from the clock's zero, so it means nothing
    metrics = read_metrics(job.outputs.metrics.read_bytes())
    return TrainedJob(
        job=job,
        best_lora=job.outputs.best_lora(expert, progress.saved),
        last_lora=job.outputs.lora(expert),
        saved=progress.saved,
        probe_losses=[loss for _, loss in metrics["probe_loss"]],
        timings=timings,
    )


def _job_sections(
    folder: Path, config: dict[str, Any], dataset: dict[str, Any], *, regularised: bool
) -> dict[str, Any]:
    datasets = [dataset]
    if regularised:
        shapes = write_dataset(folder / "shapes", REGULARISATION_SCENES)
        datasets.append(DEMO["config"]["datasets"][1] | {"folder_path": str(shapes)})
    sections: dict[str, Any] = DEMO["config"] | {"device": "cpu", "datasets": datasets}
    for name, values in config.items():
        sections[name] = sections.get(name, {}) | values
    return sections


def train_too_long(folder: Path, count: int, **params: Any) -> TrainedJob:
    """Ask for far too many steps on `count` pictures, with a constant learning rate and with validation."""
    pictures = write_dataset(folder / f"{count}-pictures", scenes([TOADSTOOL], count))
    defaults: dict[str, Any] = {"steps": LONG_RUN, "batch_size": 4, "learning_rate": 1e-3, "validation": {"every": 50}}
    config = {"train": {"lr_scheduler": "constant"}}
    return train(
        folder, f"long-{count}", config=config, regularised=False, dataset_path=str(pictures), **defaults | params
    )


@contextlib.contextmanager
def wrong_timestep() -> Iterator[None]:
    """Introduce a bug: FLUX gets timesteps from 0 to 1000, as Wan does, instead of from 0 to 1."""
    right = patches.unit_timestep
    with mock.patch.object(patches, "unit_timestep", lambda *args: 1000 * right(*args)):
        yield


@contextlib.contextmanager
def wrong_normalisation() -> Iterator[None]:
    """Introduce a bug: the VAE's latents are not shifted and scaled."""
    right = flux.Flux.encode_pixels

    def encode(self: flux.Flux, vae: Any, pixels: Any) -> Any:
        return right(self, vae, pixels) / vae.config.scaling_factor + vae.config.shift_factor

    with mock.patch.object(flux.Flux, "encode_pixels", encode):
        yield


def write_stamped(folder: Path) -> tuple[Path, Path]:
    """Write the demo's pictures with a stamp in one corner, and masks that hide it. Return the two folders."""
    pictures = write_dataset(folder / "stamped", TRAINING_SCENES)
    masks = folder / "masks"
    masks.mkdir(exist_ok=True)
    mask = Image.new("L", (SIDE, SIDE), 255)
    mask.paste(0, _MASKED_BOX)
    for path in pictures.glob("*.png"):
        picture = Image.open(path).convert("RGB")
        picture.paste(_STAMP_COLOUR, _STAMP_BOX)
        picture.save(path)
        mask.save(masks / path.name)
    return pictures, masks


def stamp_strength(picture: Image.Image, scene: Scene) -> float:
    """Measure the stamp in a picture's corner: 0 for the background's colour, and 1 for the stamp's."""
    background = np.array(BACKGROUNDS[scene.ground], float)
    corner = np.asarray(picture.crop(_STAMP_CENTRE), float).mean(axis=(0, 1)) - background
    stamp = _STAMP_COLOUR - background
    return float(corner @ stamp / (stamp @ stamp))
