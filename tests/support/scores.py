"""Scores that a test dictates, for the code that acts on them."""

import os
from pathlib import Path
from unittest import mock

from lorapod.formats.scores import Scores
from tests.support import ROOT
from tests.support.weights import component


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


def _stand_in_folder():
    return str(component(Path("stand-in").absolute(), "text_encoder"))
