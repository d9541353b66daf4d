"""Scoring a round of previews. It reads only image files, so it cannot change what is trained.

A failure is one warning, and the job goes on without scores.
"""

import dataclasses
import io
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from PIL import Image

from lorapod.config.scoring import drift_indexes, likeness_indexes, no_scores_warning
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.metrics import ScoreBasis, TrainingHistory
from lorapod.formats.scores import Scores, advice, recommended_step
from lorapod.run_state.fingerprint import digest
from lorapod.weights.resolve import score_model_part
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.runtime.reporter import Reporter, one_line
from lorapod_trainer.scoring.encoder import Features, ImageEncoder
from lorapod_trainer.scoring.measures import score_round
from lorapod_trainer.scoring.references import read_pictures, reference_paths

log = logging.getLogger(__name__)


class Scorer:
    """Every process has one, and adds the scores to its history. Only the first process measures them."""

    def __init__(
        self, settings: Settings, job: TrainerJob, history: TrainingHistory, start_step: int, reporter: Reporter
    ) -> None:
        self._job = job
        self._history = history
        self._reporter = reporter
        self._part = score_model_part(settings, job.score_model) if job.score_model else None
        self._likeness_indexes = likeness_indexes(job.previews)
        self._drift_indexes = drift_indexes(job.previews)
        self._encoder: ImageEncoder | None = None  # loaded at the first round after step 0, so that no first step waits
        self._references: list[Features] = []
        self._base: dict[int, Features] = {}  # the base model's pictures, by the preview's index
        self._has_failed = False
        if job.score_model:
            self._drop_incomparable_scores(start_step)

    def is_due(self, step: int) -> bool:
        """Return whether the previews of this step, if it has any, are still to be scored. All processes agree."""
        scores = self._history.scores
        return self._part is not None and step > (scores[-1].step if scores else 0)

    def has_encoder(self) -> bool:
        """Return whether the encoder is on this machine. A worker may still be downloading it."""
        return self._encoder_folder() is not None

    def score(self, step: int, base_pictures: Mapping[int, bytes]) -> list[Scores]:
        """Score this step's previews, and the first time also those of step 0. A round that lacks one is left out."""
        if self._has_failed:
            return []
        basis = self._history.score_basis
        includes_start = not self._history.scores and basis is not None and basis.since_step == 0
        try:
            encoder = self._load_encoder()
            if encoder is None:
                return []
            for index in base_pictures.keys() - self._base.keys():
                self._base[index] = encoder.encode(Image.open(io.BytesIO(base_pictures[index])))
            latest = self._score_round(encoder, step)
            start = self._score_round(encoder, 0) if latest and includes_start else None
        except Exception as error:
            self._has_failed = True
            cause = f"Scoring failed at step {step} ({type(error).__name__}: {one_line(error, 300)})."
            fix = f"Check that {self._job.score_model} is an undamaged DINOv2 model."
            self._reporter.warn(no_scores_warning(f"{cause} {fix}"))
            return []
        return [scores for scores in (start, latest) if scores]

    def add(self, scores: Scores) -> events.Scored:
        """Add scores to the history, and return their event."""
        all_scores = self._history.scores
        all_scores.append(scores)
        sentence = advice(all_scores, scores.step)
        numbers = ", ".join(f"{name} {value:.2f}" for name, value in scores.metrics().items())
        log.info("Step %d: %s. %s", scores.step, numbers, sentence)
        return events.Scored(scores=scores, recommended_step=recommended_step(all_scores, scores.step), advice=sentence)

    def _drop_incomparable_scores(self, start_step: int) -> None:
        """Start the scores afresh if a resumed job has other previews, or another encoder."""
        history = self._history
        requests = [self._job.previews[index] for index in self._likeness_indexes + self._drift_indexes]
        current = digest([self._job.score_model, [dataclasses.asdict(request) for request in requests]])
        if history.score_basis and history.score_basis.digest == current:
            return
        if history.scores:
            self._reporter.warn(
                f"The previews or their score_model have changed, so the scores start again at step {start_step}."
            )
        history.scores.clear()
        history.score_basis = ScoreBasis(digest=current, since_step=start_step)

    def _encoder_folder(self) -> Path | None:
        return self._part.find() if self._part else None

    def _load_encoder(self) -> ImageEncoder | None:
        """Load the encoder and encode the references, unless that is done. Return None if it is not here yet."""
        folder = None if self._encoder else self._encoder_folder()
        if folder:
            job = self._job
            encoder = ImageEncoder(folder)
            prompts = {job.previews[index].prompt for index in self._likeness_indexes}
            paths = reference_paths(job.datasets, prompts, job.process)
            self._references = [encoder.encode(picture) for picture in read_pictures(paths)]
            self._encoder = encoder
        return self._encoder

    def _score_round(self, encoder: ImageEncoder, step: int) -> Scores | None:
        files = {index: path for file_step, index, path in self._job.outputs.samples() if file_step == step}
        if not files.keys() >= set(self._likeness_indexes):
            return None

        def features_of(index: int) -> Features:
            with Image.open(files[index]) as picture:
                return encoder.encode(picture)

        of_subject = [features_of(index) for index in self._likeness_indexes]
        of_others = []
        if files.keys() & self._base.keys() >= set(self._drift_indexes):
            of_others = [(self._base[index], features_of(index)) for index in self._drift_indexes]
        scores = score_round(step, self._references, of_subject, of_others)
        if not all(map(math.isfinite, scores.metrics().values())):  # no event or record could hold it
            raise ValueError("a score is not a number")
        return scores.model_copy(update={"is_memorising": self._history.is_memorising(step)})
