"""Scoring a recorded run with the trainer's own functions, and replaying its choice and its early stop."""

import functools
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from benchmarks.likeness.runs import Recording
from lorapod.config.samples import previews_of
from lorapod.config.schema import ValidationConfig
from lorapod.config.scoring import drift_indexes, likeness_indexes
from lorapod.data.items import Item, ScannedDataset
from lorapod.formats.metrics import Evaluation, TrainingHistory, read_metrics
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.scores import Scores
from lorapod.models import MODELS
from lorapod_trainer.scoring.encoder import Features, ImageEncoder
from lorapod_trainer.scoring.measures import score_round
from lorapod_trainer.scoring.references import reference_paths

Encode = Callable[[Path], Features]


def cached_encoder(folder: Path) -> Encode:
    """Return a function that encodes each picture file once."""
    encoder = ImageEncoder(folder)
    return functools.cache(lambda path: encoder.encode(Image.open(path)))


def scores_of(recording: Recording, encode: Encode, indexes: list[int]) -> list[Scores]:
    """Score each round as a job with these of the run's previews would, without validation."""
    process = recording.process
    all_previews = previews_of(MODELS["flux_dev"], process)
    previews = [all_previews[index] for index in indexes]
    of_subject = [indexes[position] for position in likeness_indexes(previews)]
    of_others = [indexes[position] for position in drift_indexes(previews)]
    prompts = {all_previews[index].prompt for index in of_subject}
    paths = reference_paths([_dataset_of(recording)], prompts, process)
    references = [encode(path) for path in paths]
    files = {(step, index): path for step, index, path in _outputs_of(recording).samples()}
    return [
        score_round(
            step,
            references,
            [encode(files[step, index]) for index in of_subject],
            [(encode(files[0, index]), encode(files[step, index])) for index in of_others],
        )
        for step in (0, *recording.verdicts)
    ]


def with_validation(recording: Recording, rounds: list[Scores]) -> tuple[int, int]:
    """Return the chosen step and the last step of a job with these scores and the default patience.

    A job without scores can stop between two saves. It is then counted as stopping at the later one.
    """
    assert recording.process.validation
    validation = ValidationConfig(every=recording.process.validation.every)
    process = recording.process.model_copy(update={"validation": validation})
    losses = validation_losses(recording)
    history = TrainingHistory()
    for step in range(process.train.steps + 1):
        if step in losses:
            history.add(Evaluation(kind="validation", step=step, losses={"": losses[step]}))
        is_memorising = history.is_memorising(step)
        history.scores += [
            each.model_copy(update={"is_memorising": is_memorising}) for each in rounds if each.step == step
        ]
        if history.has_stalled(step, process):
            break
    last_step = next_save(recording, step)
    return history.best_steps(last_step, is_last=True)[""], last_step


def validation_losses(recording: Recording) -> dict[int, float]:
    return dict(read_metrics(_outputs_of(recording).metrics.read_bytes())["validation_loss"])


def next_save(recording: Recording, step: int) -> int:
    """Return the first judged save from this step on."""
    return min(saved for saved in recording.verdicts if saved >= step)


def _outputs_of(recording: Recording) -> OutputFolder:
    return OutputFolder(recording.folder, recording.folder.name)


def _dataset_of(recording: Recording) -> ScannedDataset:
    items = []
    for entry in recording.items:
        path = Path(str(entry["path"]))
        caption = path.with_suffix(".txt").read_text()
        items.append(Item(name=path.name, path=path, size=(0, 0), caption=caption, held_out=bool(entry["held_out"])))
    return ScannedDataset(settings=recording.process.datasets[0], items=items, skipped=[], warnings=[])
