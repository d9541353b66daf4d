"""Which of the LoRAs in a store are one job's saves. Nothing here contacts the store: see `trained_job.py`.

Each attempt's record lists the job's stored LoRAs with their checksums. A LoRA that no record lists, such as one from
the first release, counts only if no other job has ever saved under the name.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

from lorapod.core.errors import JobError
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import Save, SavedLora, StoredAttempt, StoredResult, StoredSave
from lorapod.formats.scores import Scores
from lorapod.run_state.fingerprint import differences
from lorapod.run_state.recommendation import Recommendation, recommend, with_current_choice, with_scores

MAX_SAVES_IN_RESULT = 100
_MAX_STEPS_IN_MESSAGE = 40


@dataclass(frozen=True, kw_only=True)
class OwnRecords:
    """Those of the records under a name that describe one job's files as they are now."""

    name: str
    claims: list[StoredAttempt]  # since another job last saved under the name, with the latest last
    result: StoredResult | None
    owns_unlisted: bool  # whether a LoRA that no record lists is this job's
    run_ids: list[str]  # of all the job's claims. A pod recovers its saves into a folder that is named after its run

    @classmethod
    def of(
        cls, name: str, fingerprint: Fingerprint, attempts: Iterable[StoredAttempt], result: StoredResult | None
    ) -> Self:
        """Select the records of the job that has this fingerprint."""
        claims: list[StoredAttempt] = []
        run_ids = []
        is_latest = True
        is_only_saver = True
        for attempt in sorted((each for each in attempts if each.claim), key=lambda each: each.rank):
            is_latest = not differences(attempt.fingerprint, fingerprint)
            if is_latest:
                claims.append(attempt)
                run_ids.append(attempt.job_id)
            elif attempt.save or attempt.announced_save:
                claims = []
                is_only_saver = False
        owns_unlisted = is_latest and is_only_saver
        has_own_result = owns_unlisted and result is not None and not differences(result.fingerprint, fingerprint)
        return cls(
            name=name,
            claims=claims if is_latest else [],
            result=result if has_own_result else None,
            owns_unlisted=owns_unlisted,
            run_ids=list(dict.fromkeys(filter(None, run_ids))),
        )

    @property
    def latest_list(self) -> StoredAttempt | None:
        """The latest attempt that lists the job's LoRAs."""
        return next((attempt for attempt in reversed(self.claims) if attempt.loras), None)

    @property
    def temporary_steps(self) -> set[int]:
        """The steps that were saved only so that the job could resume."""
        return set(self.latest_list.temporary_steps) if self.latest_list else set()

    @property
    def scores(self) -> list[Scores]:
        """The scores of the job's previews, oldest first."""
        for attempt in reversed(self.claims):
            if attempt.scores is not None:
                return attempt.scores
        return self.result.scores if self.result else []

    def last_saves(self) -> list[StoredSave]:
        """Return the save that each record ends with, with the latest last."""
        saves = [save_of_result(self.result.model_dump())] if self.result else []
        for attempt in self.claims:
            saves += [attempt.save, attempt.announced_save]
        return [save for save in saves if save]

    def loras(self) -> dict[str, SavedLora]:
        """Return what the records say of each LoRA, by its key. The one that was recorded last is last."""
        loras: dict[str, SavedLora] = {}
        if self.result:
            _update(loras, [lora for save in self.result.saves for lora in save.loras])
            _update(loras, _loras_of(save_of_result(self.result.model_dump())))
        for attempt in self.claims:
            _update(loras, [*attempt.loras, *_loras_of(attempt.save)])
            for lora in _loras_of(attempt.announced_save):
                earlier = loras.setdefault(lora.key, lora)
                if earlier.sha256 != lora.sha256:  # The store may hold either of the two files.
                    del loras[lora.key]
        return loras


@dataclass(frozen=True, kw_only=True)
class JobSaves:
    """The saves of one job that its store holds."""

    name: str
    saves: list[Save]  # oldest first
    loras: list[SavedLora]  # the files to use: those of the newest save, or with validation each expert's best
    recommendation: Recommendation = field(default_factory=Recommendation)

    def loras_at(self, step: int | None) -> list[SavedLora]:
        """Return the files of a step's save, or for None the job's `loras`. Raise if there is no such save."""
        if not self.loras:
            raise JobError("invalid_request", f"{self.name} has no LoRA in the store.")
        if step is None:
            return self.loras
        for save in self.saves:
            if save.step == step:
                return save.loras
        nearest = sorted((save.step for save in self.saves), key=lambda other: abs(other - step))
        steps = ", ".join(map(str, sorted(nearest[:_MAX_STEPS_IN_MESSAGE])))
        more = f", and {len(nearest) - _MAX_STEPS_IN_MESSAGE} more" if nearest[_MAX_STEPS_IN_MESSAGE:] else ""
        raise JobError(
            "invalid_request", f"{self.name} has no save of step {step}. Choose one of these steps: {steps}{more}."
        )

    def for_result(self, result: Mapping[str, Any]) -> list[Save]:
        """Return the saves that a result lists. Of too many, those that it names come first, then previewed ones."""
        saves = [save for save in self.saves if save.step <= result["steps_done"]]
        needed = {result["steps_done"], self.recommendation.step, *(lora.step for lora in self.loras)}
        previewed = {preview["step"] for preview in result.get("samples") or []}
        saves.sort(key=lambda save: (save.step in needed, save.step in previewed, save.step))
        return sorted(saves[-MAX_SAVES_IN_RESULT:], key=lambda save: save.step)


def list_saves(
    records: OwnRecords,
    keys: Collection[str],
    *,
    known: StoredSave | None = None,
    recovered: Mapping[str, StoredSave | None] | None = None,
) -> JobSaves:
    """Return the job's saves whose files are all among `keys`.

    `known` is a save that the caller has proved to be in the store, and overrules the records. `recovered` has each
    subfolder that one of the job's pods has uploaded to, with the record of its newest save.
    """
    recorded = records.loras()
    _update(recorded, _loras_of(known))
    last_saves = [save for save in [*records.last_saves(), known] if save]
    present = [(save, "") for save in last_saves if _is_stored(save, recorded, keys)][-1:]

    # Of two files for one step, the one that comes later here is listed.
    loras: list[SavedLora] = []
    for folder, save in (recovered or {}).items():
        loras += [*_unlisted_loras(records.name, keys, folder), *_loras_of(save, folder)]
        if save and all(lora.key in keys for lora in _loras_of(save, folder)):
            present.append((save, folder))
    if records.owns_unlisted:  # A later file may be incomplete, and no worker has checked it.
        last_step = max((save.step for save in last_saves), default=0)
        loras = [lora for lora in _unlisted_loras(records.name, keys, "") if lora.step <= last_step] + loras
    loras = [lora for lora in [*loras, *recorded.values()] if lora.key in keys]
    if not loras:
        return JobSaves(name=records.name, saves=[], loras=[])

    newest, folder = max(present, key=lambda pair: (pair[0].step, pair[0].final), default=(None, ""))
    if newest and not folder:  # A pod has made its own choice, from scores that the store may lack.
        newest = with_current_choice(newest, records.scores)
    newest_loras = _loras_of(newest, folder)
    hidden_steps = records.temporary_steps - {lora.step for lora in newest_loras} - {newest and newest.step}
    saves = [save for save in _whole_saves([*loras, *newest_loras]) if save.step not in hidden_steps]
    chosen = saves[-1].loras if saves else []
    if newest:
        chosen = [SavedLora.of(lora, newest.step, folder) for lora in newest.picks or newest.loras]

    steps = [save.step for save in saves]
    recommendation = recommend(records.scores, steps, newest.step if newest else max(steps, default=0))
    if newest and newest.picks and recommendation.step != chosen[0].step:  # the choice had scores that are not here
        recommendation = Recommendation()
    return JobSaves(
        name=records.name, saves=with_scores(saves, records.scores), loras=chosen, recommendation=recommendation
    )


def save_of_result(result: Mapping[str, Any]) -> StoredSave | None:
    """Return the save that a `train` result ends with, if it has LoRAs."""
    if not result.get("loras"):
        return None
    last_loras = result.get("last_loras")
    return StoredSave(
        step=result["steps_done"],
        final=result["finished"],
        loras=last_loras or result["loras"],
        picks=result["loras"] if last_loras else [],
    )


def dump_saves(
    saves: Iterable[Save], links: Mapping[str, str], path_of: Callable[[SavedLora], Path | None]
) -> list[dict[str, Any]]:
    """Return saves as a result has them. `links` is by key, and `path_of` returns None for a file that has no path."""

    def dump_lora(lora: SavedLora) -> dict[str, Any]:
        path = path_of(lora)
        entry = lora.model_dump() | {"path": path and str(path), "url": links.get(lora.key)}
        return {key: value for key, value in entry.items() if value is not None}

    return [save.model_dump(exclude_none=True) | {"loras": list(map(dump_lora, save.loras))} for save in saves]


def _loras_of(save: StoredSave | None, folder: str = "") -> list[SavedLora]:
    if save is None:
        return []
    return [SavedLora.of(lora, save.step, folder) for lora in save.picks + save.loras]


def _update(loras: dict[str, SavedLora], newer: Iterable[SavedLora]) -> None:
    for lora in newer:
        loras.pop(lora.key, None)
        loras[lora.key] = lora


def _is_stored(save: StoredSave, recorded: Mapping[str, SavedLora], keys: Collection[str]) -> bool:
    """Tell whether a save's files are in the store, and have not been replaced since."""
    stored = {(key, lora.sha256) for key, lora in recorded.items() if key in keys}
    return all((lora.key, lora.sha256) in stored for lora in _loras_of(save))


def _unlisted_loras(name: str, keys: Iterable[str], folder: str) -> list[SavedLora]:
    """Describe the periodic LoRAs in a folder by their names alone."""
    outputs = OutputFolder(Path(), name)
    files = [key.removeprefix(folder) for key in keys if key.startswith(folder)]
    loras = []
    for step, names in outputs.saves_among(files).items():
        if step is not None:
            for file in names:
                expert = PurePosixPath(file).stem.removeprefix(f"{name}_{step:09d}").removeprefix("_")
                loras.append(SavedLora(file=file, expert=expert or None, step=step, folder=folder))
    return loras


def _whole_saves(loras: Sequence[SavedLora]) -> list[Save]:
    """Group LoRAs by step, and leave out each step that lacks one of the experts."""
    by_step: dict[int, dict[str, SavedLora]] = {}
    for lora in loras:
        by_step.setdefault(lora.step, {})[lora.expert or ""] = lora
    experts = sorted({lora.expert or "" for lora in loras})
    return [
        Save(step=step, loras=[by_expert[expert] for expert in experts])
        for step, by_expert in sorted(by_step.items())
        if len(by_expert) == len(experts)
    ]
