import itertools
import json
from pathlib import Path

import pytest
from PIL import Image

from lorapod.config.request import Params
from lorapod.config.samples import previews_of
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import StoredPreview
from lorapod.models import MODELS
from lorapod.report.page import report_page
from lorapod.report.summary import LoraFile, TrainingSummary
from tests.support import FORMAT_1
from tests.support.intake import prepared
from tests.support.media import photos
from tests.worker.train.conftest import folder, jobs, s3  # noqa: F401

# For the stand-in trainer: previews that are pictures, and curves.
_PREVIEWS_AND_CURVES = """
from PIL import Image
from lorapod.formats.metrics import Evaluation, TrainingHistory

def preview():
    for index, item in enumerate(process.sample.items):
        path = outputs.preview(time.time_ns() // 10**6, step, index, "jpg")
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (96, 64), (step * 10 % 256, index * 100 % 256, 0)).save(path)
        emit(events.Sample(path=str(path), step=step, prompt=item.prompt))

points = [(kind, at) for kind in ("probe", "validation") for at in range(0, steps + 1, 2)]
evaluations = [Evaluation(kind=kind, step=at, losses={"": 1 + abs(at - 2)}) for kind, at in points]
atomic_write(outputs.metrics, TrainingHistory(losses=[0.5] * steps, evaluations=evaluations).dump_metrics())
"""
_STEP_2_IS_BEST = """
events.Saved = lambda plain=events.Saved, **given: plain(**given, best_steps={"": 2}, best_validation=1)
if step:  # on a new disk
    best = safetensors.numpy.save({"x.lora_B.weight": np.full(4, 2, np.float32)}, {"training_info": '{"step": 2}'})
    atomic_write(outputs.folder / "n_000000002.safetensors", best)
"""


class TrainedJob:
    """A job named "n", with the files and facts of a trained job. No trainer runs."""

    def __init__(self, key="flux_dev", **params):
        params = {"dataset_path": str(photos(Path("photos"))), "resolution": 64, "steps": 4} | params
        job = prepared(MODELS[key], Params(**params))
        self.prepared = job
        self.outputs = OutputFolder.of("n", job.process)
        self.previews = []
        self.last_loras = []
        self.saves = []
        self.loras = [LoraFile(file=self.outputs.lora(e).name, expert=e.name) for e in job.model.experts]

    def write_previews(self, steps, frames=1):
        """Write a preview for each prompt at each step. Its red value is ten times its step."""
        (self.outputs.folder / "samples").mkdir(parents=True)
        requests = previews_of(self.prepared.model, self.prepared.process)
        for step, (index, request) in itertools.product(steps, enumerate(requests)):
            first, *rest = (Image.new("RGB", (64, 64), (step * 10 % 256, 7 * n, 0)) for n in range(frames))
            path = self.outputs.preview(1, step, index, "webp" if rest else "jpg")
            first.save(path, **({"save_all": True, "append_images": rest, "duration": 60} if rest else {}))
            self.previews.append(StoredPreview(file=self.outputs.key(path), step=step, prompt=request.prompt))

    @property
    def trained(self):
        model, process = self.prepared.model, self.prepared.process
        files = {"loras": self.loras, "last_loras": self.last_loras, "previews": self.previews}
        files["saves"] = self.saves
        files["has_pairs"] = any(dataset.has_pairs for dataset in self.prepared.datasets)
        return TrainingSummary(name="n", model=model, process=process, steps=process.train.steps, **files)

    def report(self, seconds=600, **more):
        result = json.loads((FORMAT_1 / "worker/store/finished/result.json").read_text())
        result["loras"] = [lora.model_dump() | {"bytes": 10**8} for lora in self.loras]
        return report_page(self.trained, result | more, self.prepared.datasets, self.outputs, seconds)


@pytest.fixture
def trained_job():
    return TrainedJob


@pytest.fixture
def trainer_writes_previews_and_curves(monkeypatch):
    monkeypatch.setenv("AT_START", _PREVIEWS_AND_CURVES)


@pytest.fixture
def step_2_is_best(trainer_writes_previews_and_curves, monkeypatch):
    """The stand-in trainer finds step 2 the best."""
    monkeypatch.setenv("AT_START", _PREVIEWS_AND_CURVES + _STEP_2_IS_BEST)
