"""The study's toy runs. Each is trained once, and its saves are judged against the true drawings."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from benchmarks import variations
from benchmarks.judge import KNOWN, Judge
from lorapod.config.schema import ProcessConfig, SampleItem
from lorapod.demo.drawings import BACKGROUNDS, SAILBOAT, TOADSTOOL, scenes, write_dataset

Half = Literal["tuning", "reported"]
TOO_FEW_STEPS = 200
TOO_MANY_STEPS = 1200
# A default job has 2,000 steps, with previews every 250 and validations every 100.
ROUNDS = 8
VALIDATIONS = 20
DEFAULT_PREVIEWS = 3  # these come first, and the richer set's follow
_KNOWN_PROMPTS = ["a blue square on sand", "a yellow triangle on slate"]
_JUDGED_CONCEPTS = 16
_JUDGED_KNOWN = KNOWN[:20]


@dataclass(frozen=True)
class Run:
    seed: int
    concept: str
    pictures: int
    steps: int
    regularised: bool
    ema: bool  # some presets average the weights, and others do not

    def __str__(self) -> str:
        extras = ", is_reg" * self.regularised + ", EMA" * self.ema
        return f"{self.concept}, {self.pictures} pictures, {self.steps} steps{extras}"


# The reported runs were fixed before they were trained. After any more tuning, make new runs to report.
RUNS: dict[Half, list[Run]] = {
    "tuning": [
        Run(1, TOADSTOOL, 6, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(2, SAILBOAT, 24, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(3, TOADSTOOL, 12, TOO_MANY_STEPS, regularised=True, ema=True),
        Run(4, SAILBOAT, 48, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(5, TOADSTOOL, 48, TOO_FEW_STEPS, regularised=False, ema=True),
        Run(6, SAILBOAT, 6, TOO_FEW_STEPS, regularised=True, ema=False),
        Run(7, SAILBOAT, 6, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(8, TOADSTOOL, 48, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(9, SAILBOAT, 12, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(10, TOADSTOOL, 24, TOO_MANY_STEPS, regularised=True, ema=True),
        Run(11, SAILBOAT, 48, TOO_FEW_STEPS, regularised=False, ema=False),
        Run(12, TOADSTOOL, 6, TOO_FEW_STEPS, regularised=True, ema=True),
        Run(13, SAILBOAT, 6, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(14, TOADSTOOL, 12, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(15, SAILBOAT, 24, TOO_MANY_STEPS, regularised=True, ema=True),
        Run(16, TOADSTOOL, 48, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(17, TOADSTOOL, 24, TOO_FEW_STEPS, regularised=False, ema=False),
        Run(18, SAILBOAT, 12, TOO_FEW_STEPS, regularised=True, ema=False),
        Run(19, TOADSTOOL, 6, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(20, SAILBOAT, 48, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(21, TOADSTOOL, 6, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(22, SAILBOAT, 24, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(23, TOADSTOOL, 48, TOO_FEW_STEPS, regularised=True, ema=False),
        Run(24, SAILBOAT, 6, TOO_FEW_STEPS, regularised=False, ema=True),
        Run(25, SAILBOAT, 6, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(26, SAILBOAT, 12, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(27, TOADSTOOL, 12, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(28, TOADSTOOL, 24, TOO_MANY_STEPS, regularised=True, ema=True),
        Run(29, SAILBOAT, 24, TOO_FEW_STEPS, regularised=True, ema=True),
        Run(30, TOADSTOOL, 12, TOO_FEW_STEPS, regularised=False, ema=False),
    ],
    "reported": [
        Run(31, SAILBOAT, 6, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(32, TOADSTOOL, 48, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(33, SAILBOAT, 6, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(34, TOADSTOOL, 24, TOO_MANY_STEPS, regularised=True, ema=False),
        Run(35, SAILBOAT, 48, TOO_FEW_STEPS, regularised=True, ema=False),
        Run(36, TOADSTOOL, 6, TOO_FEW_STEPS, regularised=False, ema=True),
        Run(37, TOADSTOOL, 6, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(38, TOADSTOOL, 12, TOO_MANY_STEPS, regularised=False, ema=True),
        Run(39, SAILBOAT, 12, TOO_MANY_STEPS, regularised=False, ema=False),
        Run(40, SAILBOAT, 24, TOO_MANY_STEPS, regularised=True, ema=True),
        Run(41, TOADSTOOL, 24, TOO_FEW_STEPS, regularised=True, ema=True),
        Run(42, SAILBOAT, 12, TOO_FEW_STEPS, regularised=False, ema=False),
    ],
}


class Verdict(BaseModel):
    """The judge's scores of one save. The scorer never sees them."""

    concept: float
    known: float


class Recording(BaseModel):
    """What one run has left."""

    folder: Path  # the job's output folder
    process: ProcessConfig
    items: list[dict[str, str | bool]]
    verdicts: dict[int, Verdict]  # by step


def recording_of(run: Run, cache: Path) -> Recording:
    """Return the run's recording. It is trained and judged unless the cache has it."""
    folder = cache / f"seed-{run.seed}"
    path = folder / "recording.json"
    if not path.exists():
        shutil.rmtree(folder, ignore_errors=True)
        recording = _record(run, folder)
        path.write_text(json.dumps(recording.model_dump(mode="json", exclude_unset=True)))
    return Recording.model_validate_json(path.read_bytes())


def _record(run: Run, folder: Path) -> Recording:
    """Train to the last step, with validation that is measured but stops nothing."""
    pictures = write_dataset(folder / "subject", scenes([run.concept], run.pictures, seed=run.seed))
    every = run.steps // ROUNDS
    job = variations.train(
        folder,
        "run",
        config={
            "train": {"lr_scheduler": "constant", "ema_config": {"use_ema": run.ema}},
            "sample": {"format": "jpg"},
        },
        regularised=run.regularised,
        change=_with_richer_previews,
        dataset_path=str(pictures),
        seed=run.seed,
        steps=run.steps,
        batch_size=4,
        learning_rate=2e-3,
        save_every=every,
        sample_every=every,
        sample_prompts=None,
        validation={"every": run.steps // VALIDATIONS, "patience": 0},
    ).job

    verdicts = {}
    for step in range(every, run.steps + 1, every):
        judge = Judge(job.outputs.lora(job.model.experts[0], step if step < run.steps else None))
        concept = judge.score(scenes([run.concept], _JUDGED_CONCEPTS))
        verdicts[step] = Verdict(concept=concept, known=judge.score(_JUDGED_KNOWN))
    items = [{"path": str(item.path), "held_out": item.held_out} for item in job.datasets[0].items]
    return Recording(folder=job.outputs.folder, process=job.process, items=items, verdicts=verdicts)


def _with_richer_previews(process: ProcessConfig) -> ProcessConfig:
    """Add the subject on the other backgrounds, and two known shapes. Scoring is left for afterwards."""
    defaults = process.sample.items
    assert len(defaults) == DEFAULT_PREVIEWS
    prompts = [f"{process.trigger_word} on {ground}" for ground in BACKGROUNDS] + _KNOWN_PROMPTS
    others = [SampleItem(prompt=prompt) for prompt in prompts if prompt not in {item.prompt for item in defaults}]
    sample = process.sample.model_copy(update={"samples": defaults + others, "score": False})
    return process.model_copy(update={"sample": sample})
