"""The default job that every command of `benchmarks.gpu` measures: its photos, its request and its workload."""

import asyncio
import importlib.resources
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import default_job, full_size, random_model
from benchmarks.families import shapes_of
from lorapod.config.request import Params
from lorapod.core.settings import Settings
from lorapod.models import Model
from lorapod.planning.job_plan import workload_of
from lorapod.planning.workload import Workload
from lorapod.preflight.dataset import fetch_and_scan
from lorapod.preflight.validate import check_request, with_datasets
from lorapod.worker.context import Context
from tests.support.tiny import build_model

TINY_SCALE = 8  # A tiny job's photos and resolutions are this many times smaller.
_SOURCE_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
# The stand-in for Qwen's tokenizer has one token for each of these, as the real one has for most words.
_WORDS = ("the", "image", "color", "shape", "size", "texture", "text", "of", "objects", "and")
_CAPTION_WORDS = (10, 40)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    model: Model
    device: str
    is_tiny: bool
    folder: Path  # for the photos, the weights and the job's files

    @property
    def config(self) -> dict[str, Any]:
        """Return the transformer's config."""
        return self.model.stock_config | (shapes_of(self.model).TINY_CONFIG if self.is_tiny else {})

    @property
    def weights(self) -> Path:
        return self.folder / "model"

    def params(self, **model_options: object) -> dict[str, Any]:
        """Return the request's params. At full size they name the files, and leave all else to the preset."""
        config: dict[str, Any] = {"device": self.device, "model": model_options}
        params: dict[str, Any] = {"dataset_path": str(self.folder / "photos"), "config": config}
        if self.is_tiny:
            resolutions = full_size.preset_process(self.model).datasets[0].resolution
            params["resolution"] = [side // TINY_SCALE for side in resolutions]
            config["sample"] = {"sample_steps": 2}
            # The planner would not compile so small a model. On a CPU that would also need a C++ compiler.
            config["model"]["compile"] = self.device != "cpu"
        if self.device == "cpu":
            config["train"] = {"dtype": "fp32"}
        return params

    def workload(self, **model_options: object) -> Workload:
        """Read the photos as the worker does, and return what the planner is given."""
        context = Context(settings=Settings.from_env(), job_id="benchmark")
        params = Params.model_validate(self.params(**model_options))
        checked = check_request(context.settings, self.model, params, "benchmark", context.redactor)
        block, datasets = asyncio.run(fetch_and_scan(checked, self.folder / "intake", context.settings, context.stop))
        job = with_datasets(context.settings, checked, block, datasets)
        workload = workload_of(self.model, job.process, job.datasets, {}, {})
        architecture = self.model.spec.architecture(self.config)
        return replace(workload, architecture=architecture, has_negligible_encoders=self.is_tiny)

    def write_weights(self) -> None:
        if not self.is_tiny:
            random_model.write_model(self.model, self.config, self.weights)
            return
        build_model(self.model.key, self.weights)
        family = full_size.family_on(self.model, full_size.preset_process(self.model))
        for expert in self.model.experts:
            for file in (self.weights / expert.component).iterdir():
                file.unlink()
            empty = family.transformer_class.from_config(self.config)
            random_model.write_diffusers_model(empty, self.weights / expert.component)

    def write_photos(self) -> None:
        """Write captioned photos of a phone's size: a third each in landscape, in portrait and square."""
        (self.folder / "photos").mkdir()
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._write_photo, range(default_job.PHOTO_COUNT)))

    def _write_photo(self, number: int) -> None:
        """Write a random crop of one of scikit-image's photos, so that no two count as duplicates."""
        rng = random.Random(number)
        sizes = default_job.PHOTOS["mixed"]
        scale = TINY_SCALE if self.is_tiny else 1
        width, height = (side // scale for side in sizes[number % len(sizes)])
        source = importlib.resources.files("skimage") / "data" / _SOURCE_PHOTOS[number % len(_SOURCE_PHOTOS)]
        path = self.folder / "photos" / f"{number:02}.jpg"
        with Image.open(str(source)) as image:
            left, top = (rng.uniform(0, side / 2) for side in image.size)
            box = (left, top, left + image.width / 2, top + image.height / 2)
            image.convert("RGB").resize((width, height), box=box).save(path, icc_profile=None)
        words = rng.choices(_WORDS, k=rng.randint(*_CAPTION_WORDS))
        path.with_suffix(".txt").write_text(" ".join(words))
