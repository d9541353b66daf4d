"""Scores that a test dictates, for the code that acts on them."""

import os
from pathlib import Path
from unittest import mock

from lorapod.formats.scores import Scores
from tests.support import ROOT
from tests.support.weights import component

_QUICK_SCORES = """
from PIL import Image
from lorapod.formats.metrics import TrainingHistory
from lorapod.formats.scores import Scores, best_of

history = TrainingHistory(losses=[0.5] * steps)

def with_history(plain=events.Saved, **given):
    best = best_of(history.scores)
    best_steps = {"": best.step if best else step} if process.validation else {}
    return plain(**given, scores=history.scores, best_steps=best_steps)

events.Saved = with_history

def preview():
    for index, item in enumerate(process.sample.items):
        path = outputs.preview(time.time_ns() // 10**6, step, index, "jpg")
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (64, 64), (step * 30, index * 100, 0)).save(path)
        emit(events.Sample(path=str(path), step=step, prompt=item.prompt))
    history.scores.append(Scores(step=step, likeness=likeness[step], copying=0.5, drift=0.125))
    atomic_write(outputs.metrics, history.dump_metrics())
    emit(events.Scored(scores=history.scores[-1], recommended_step=step, advice=""))
"""
PEAK_AT_2 = {0: 0.1, 2: 0.8, 4: 0.45, 6: 0.4}
RISING = {0: 0.1, 2: 0.4, 4: 0.6, 6: 0.8}


def script_likeness(monkeypatch, likeness):
    """Turn scoring on with a stand-in encoder, and give the previews of each step this likeness."""

    def score_round(step, *_):
        return Scores(step=step, likeness=likeness[step], copying=0.5)

    monkeypatch.setenv("LORAPOD_SCORE_MODEL", _stand_in_folder())
    monkeypatch.setattr("lorapod_trainer.train.scorer.ImageEncoder", mock.MagicMock())
    monkeypatch.setattr("lorapod_trainer.train.scorer.score_round", score_round)


def use_scripted_trainer(monkeypatch, likeness):
    """Do the same in a worker's trainer. Its losses on fixed examples rise with the step, as if it memorised."""
    folder = Path("scripted").absolute()
    folder.mkdir()
    (folder / "lorapod_trainer").symlink_to(ROOT / "ai-toolkit" / "lorapod_trainer")
    script = f"import sys\nsys.path.append({str(ROOT)!r})\nimport {__name__}\n{__name__}.patch_trainer({likeness})\n"
    (folder / "run.py").write_text(script + (ROOT / "ai-toolkit" / "run.py").read_text())
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(folder))
    monkeypatch.setenv("LORAPOD_SCORE_MODEL", _stand_in_folder())


def patch_trainer(likeness):
    import pytest

    from lorapod_trainer.train.evaluate import Evaluator

    class RisingEvaluator(Evaluator):
        def __init__(self, process, examples, batches, stepper, *args, **kwargs):
            super().__init__(process, examples, batches, stepper, *args, **kwargs)
            self.mean_loss = lambda *_: float(stepper.steps_done)

    folder = os.environ["LORAPOD_SCORE_MODEL"]
    patches = pytest.MonkeyPatch()
    script_likeness(patches, likeness)
    patches.setenv("LORAPOD_SCORE_MODEL", folder)
    patches.setattr("lorapod_trainer.run.build.Evaluator", RisingEvaluator)


def score_in_quick_trainer(monkeypatch, likeness):
    """Have the quick trainer preview with pictures, and give them this likeness, by step. It does not resume scores."""
    monkeypatch.setenv("AT_START", f"likeness = {likeness}\n{_QUICK_SCORES}")


def use_stand_in_encoder(monkeypatch):
    """Turn scoring on in a worker, whose default previews then include the one for drift."""
    monkeypatch.setenv("LORAPOD_SCORE_MODEL", _stand_in_folder())


def _stand_in_folder():
    return str(component(Path("stand-in").absolute(), "text_encoder"))
