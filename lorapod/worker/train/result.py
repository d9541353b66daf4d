"""Building the result of the `train` action."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.config.presets import has_own_prompts
from lorapod.config.samples import previews_of
from lorapod.config.schema import ValidationConfig
from lorapod.core.results import Result
from lorapod.formats.events import Saved
from lorapod.formats.output_folder import first_and_last_previews
from lorapod.formats.records import (
    MAX_PROMPT_LENGTH,
    RECORD_FIELDS,
    Save,
    SavedLora,
    StoredLora,
    StoredResult,
    StoredSave,
    StoredValidation,
)
from lorapod.preflight.dataset import sources_digest
from lorapod.preflight.validate import CheckedJob
from lorapod.run_state import fingerprint
from lorapod.run_state.recommendation import with_current_choice
from lorapod.run_state.saves import JobSaves, dump_saves, list_saves, save_of_result
from lorapod.worker.storage.lora_list import own_records
from lorapod.worker.train.dataset import JobDataset
from lorapod.worker.train.session import Session

MAX_WARNINGS = 50


@dataclass(frozen=True, kw_only=True)
class JobOutcome:
    """The result of a job's stages, before it is published."""

    job: CheckedJob  # a PreparedJob, if the attempt read its dataset
    result: Result  # without the fields that `complete_result` adds
    saves: JobSaves

    @property
    def listed_saves(self) -> list[Save]:
        """The saves that the result lists."""
        return self.saves.for_result(self.result)


def source_digests(checked: CheckedJob) -> dict[str, str]:
    """Return digests of how the request names its data and its weights, whatever those names now lead to."""
    return {"data": sources_digest(checked), "weights": fingerprint.weights_by_name(checked.process.model)}


def replayed_outcome(
    session: Session, checked: CheckedJob, dataset: JobDataset | None, finished: StoredResult
) -> JobOutcome:
    """Describe a job that had finished before this attempt."""
    steps = checked.process.train.steps
    if steps < finished.steps_done:
        session.progress.warn(f"steps is {steps}, but the job had reached step {finished.steps_done} already.")
    if _has_new_prompts(session, checked, finished):
        session.progress.warn(
            "The job had finished already, so its new sample_prompts were not generated. To generate them, send the "
            f'generate action with name "{checked.name}" and these prompts, or run `lorapod generate {checked.name}`.'
        )
    result = finished.model_dump(exclude={*RECORD_FIELDS, "status", "saves", "metadata"})
    result["replayed"] = True
    result["resumed_from_step"] = finished.steps_done
    return JobOutcome(job=dataset.job if dataset else checked, result=result, saves=_stored_saves(session, result))


def trained_outcome(session: Session, checked: CheckedJob, dataset: JobDataset | None) -> JobOutcome:
    """Describe what the store holds. If this attempt stopped before its first save, that is an earlier one's work."""
    job = dataset.job if dataset else checked
    progress = session.progress
    train = job.process.train
    validation = job.process.validation
    save = _proven_save(session)

    stop_reason = _stop_reason(session, save, train.steps)
    finished = stop_reason in ("completed", "early_stop")
    steps_done = save.step if save else 0
    resumed_from = steps_done if progress.resumed_from is None else progress.resumed_from
    last_loras = save.loras if save else []
    best_loras = save.picks if save else []
    default_plan = {
        "device": progress.device,
        "dtype": train.dtype,
        "gradient_checkpointing": train.gradient_checkpointing is not False,
    }
    result = {
        "job_name": job.name,
        "model": job.model.key,
        "loras": _dump_loras(best_loras or last_loras),
        "last_loras": _dump_loras(last_loras) if validation else [],
        "samples": _samples(session),
        "steps_done": steps_done,
        "steps_total": train.steps,
        "resumed_from_step": resumed_from,
        "replayed": finished and resumed_from >= steps_done,
        "finished": finished,
        "stop_reason": stop_reason,
        "loss": _loss(save),
        "validation": validation and _validation(validation, progress.saved),
        "trainable_parameters": progress.ready and progress.ready.trainable_parameters,
        "peak_memory_bytes": progress.saved and progress.saved.peak_memory_bytes,
        "dataset": dataset and dataset.job.report,
        "plan": default_plan | progress.plan,
    }
    return JobOutcome(job=job, result=result, saves=_stored_saves(session, result))


def complete_result(session: Session, outcome: JobOutcome, links: Mapping[str, str]) -> Result:
    """Return the result with the fields that differ on each attempt: paths, links, timings, cost and warnings."""
    result = outcome.result
    progress = session.progress
    location = session.store_location
    folder = session.result_folder

    def path_of(lora: SavedLora) -> Path | None:
        path = folder / lora.file
        is_in_store = location is not None and location.kind == "folder"
        return path if is_in_store or path.exists() else None  # a worker deletes its copies of the earlier saves

    timings = progress.timings()
    return result | {
        "output_path": outcome.job.process.training_folder,
        "store": location and str(location),
        "loras": [session.with_location(lora, links) for lora in result["loras"]],
        "last_loras": [session.with_location(lora, links) for lora in result["last_loras"]],
        "saves": dump_saves(outcome.listed_saves, links, path_of),
        **outcome.saves.recommendation.fields(),
        "samples": [session.with_location(sample, links) for sample in result["samples"]],
        "captions_path": progress.captions_folder and folder / progress.captions_folder.name,
        "tracking_url": progress.tracking_url or result.get("tracking_url"),
        "timings": timings,
        "cost": _cost(session, timings),
        "warnings": progress.warnings[:MAX_WARNINGS],
    }


def _has_new_prompts(session: Session, checked: CheckedJob, finished: StoredResult) -> bool:
    """Tell whether the request has a prompt of its own that the finished job has no preview of."""
    if not has_own_prompts(checked.params):
        return False
    previews = previews_of(checked.model, checked.process)
    prompts = {session.context.redactor.text(preview.prompt)[:MAX_PROMPT_LENGTH] for preview in previews}
    return not prompts <= {sample.prompt for sample in finished.samples}


def _stored_saves(session: Session, result: Result) -> JobSaves:
    """List the job's saves in the store. There are none unless the result's LoRAs are proved to be this job's."""
    lease = session.lease
    outputs = session.outputs
    known = save_of_result(result)
    if known is None:
        return JobSaves(name=outputs.name, saves=[], loras=[])
    keys = lease.keys | {lora.key for lora in lease.attempt.loras}  # The Hub keeps the outdated ones.
    if session.in_place:  # The trainer adds and deletes files there.
        keys = set(outputs.keys())
    return list_saves(own_records(lease, outputs.name), keys, known=known)


def _proven_save(session: Session) -> StoredSave | None:
    """Return the newest save in the store, unless this attempt stopped before it could prove that it is this job's."""
    save = session.lease.newest_save
    is_proven = session.folder_guard.is_taken and "weights" in session.lease.attempt.fingerprint
    if save and not is_proven:
        session.progress.warn(
            "The store has a save under this name, but this attempt stopped before it could check that the save is "
            "this job's. Send the job again with a higher max_seconds or max_cost_usd to resume it."
        )
        return None
    return save and with_current_choice(save, own_records(session.lease, session.outputs.name).scores)


def _stop_reason(session: Session, save: StoredSave | None, steps_total: int) -> str:
    if save is None:
        return session.deadline.reason
    # Without a claim, another attempt may be training further.
    if save.final and save.step >= steps_total and session.lease.has_claimed:
        return "completed"
    # Only this attempt's trainer can say whether an earlier attempt's early stop still holds.
    own_save = session.progress.saved
    if own_save and own_save.final and own_save.step == save.step:
        return "early_stop"
    return session.deadline.reason


def _dump_loras(loras: list[StoredLora]) -> list[dict[str, Any]]:
    return [lora.model_dump() for lora in loras]


def _samples(session: Session) -> list[dict[str, Any]]:
    stored = session.uploader.stored_previews
    previews = first_and_last_previews([stored[slot] for slot in sorted(stored)])
    return [preview.model_dump() | {"prompt": preview.prompt[:MAX_PROMPT_LENGTH]} for preview in previews]


def _validation(settings: ValidationConfig, saved: Saved | None) -> dict[str, Any]:
    count = saved.validations_since_best if saved else None
    return StoredValidation(every=settings.every, patience=settings.patience, without_improvement=count).model_dump()


def _loss(save: StoredSave | None) -> dict[str, Any]:
    if save is None:
        return {"first": None, "last": None}
    loss = {"first": save.first_loss, "last": save.last_loss}
    if save.picks:
        loss["best_validation"] = save.best_validation
        loss["best_step"] = max(lora.step or 0 for lora in save.picks)
    return loss


def _cost(session: Session, timings: dict[str, float]) -> dict[str, Any]:
    """Return the time and the cost of this attempt, and of all attempts together."""
    lease = session.lease
    price = session.progress.price
    seconds = sum(timings.values())
    usd = None
    total_usd = None
    if price:
        exact_usd = price.usd_per_hour * seconds / 3600
        usd = round(exact_usd, 6)
        total_usd = round(lease.other_attempts_usd() + exact_usd, 6)
    return {
        "gpu": session.progress.gpu_name,
        "seconds": round(seconds, 3),
        "phases": timings,
        "usd_per_hour": price and price.usd_per_hour,
        "price_source": price and price.source,
        "usd": usd,
        "attempts": len(lease.other_attempts) + 1,
        "total_seconds": round(lease.other_attempts_seconds() + seconds, 3),
        "total_usd": total_usd,
    }
