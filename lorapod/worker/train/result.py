"""The `train` result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod.core.results import Result
from lorapod.formats import records
from lorapod.formats.output_folder import first_and_last_previews
from lorapod.preflight.validate import PreparedJob
from lorapod.worker.train.session import Attempt

MOST_WARNINGS = 50


def train_result(attempt: Attempt) -> Result:
    """Of what is in the store: until this attempt has saved, that is an earlier one's work."""
    job, record, save = attempt.job, attempt.record, attempt.ledger.newest_save
    train, resumed_from = job.process.train, record.resumed_from
    # Before its claim, the job has not been shown to be the one that made the save.
    finished = bool(save and save.final and save.step >= train.steps and attempt.ledger.own.claim)
    # Whether an earlier attempt's early stop still holds is for this one's trainer to say.
    stopped_early = not finished and bool(save and (own := record.saved) and own.final and own.step == save.step)
    finished |= stopped_early
    if save and "weights" not in attempt.ledger.own.fingerprint:
        record.warn(
            "These LoRAs are from an earlier attempt, with which this one had not compared all of its data and weights."
        )
    previews = first_and_last_previews([preview for _, preview in sorted(attempt.mirror.previews.items())])
    return {
        "job_name": job.name,
        "model": job.model.key,
        "loras": [lora.model_dump() for lora in save.picks or save.loras] if save else [],
        "last_loras": [lora.model_dump() for lora in save.loras] if save and job.process.validation else [],
        "samples": [p.model_dump() | {"prompt": p.prompt[: records.LONGEST_PROMPT]} for p in previews],
        "steps_done": save.step if save else 0,
        "steps_total": train.steps,
        "resumed_from_step": (save.step if save else 0) if resumed_from is None else resumed_from,
        "replayed": bool(finished and save and (resumed_from is None or resumed_from >= save.step)),
        "finished": finished,
        "stop_reason": "early_stop" if stopped_early else "completed" if finished else attempt.deadline.reason,
        "loss": _loss(save),
        "validation": job.process.validation and job.process.validation.model_dump(include={"every", "patience"}),
        "trainable_parameters": record.ready and record.ready.trainable_parameters,
        "peak_memory_bytes": record.saved and record.saved.peak_memory_bytes,
        "dataset": job.report if isinstance(job, PreparedJob) else None,
        "plan": {
            "device": record.device,
            "dtype": train.dtype,
            "gradient_checkpointing": train.gradient_checkpointing is not False,
        }
        | record.plan,
    }


def _loss(save: records.StoredSave | None) -> dict[str, Any]:
    loss: dict[str, Any] = {"first": save and save.first_loss, "last": save and save.last_loss}
    if save and save.picks:
        loss |= {"best_validation": save.best_validation, "best_step": max(pick.step or 0 for pick in save.picks)}
    return loss


def replayed_result(attempt: Attempt, stored: records.StoredResult) -> Result:
    if (steps := attempt.job.process.train.steps) < stored.steps_done:
        attempt.record.warn(f"steps is {steps}, but the job had reached step {stored.steps_done} already.")
    result = stored.model_dump(exclude={"format", "status", "fingerprint", "sources"})
    return result | {"replayed": True, "resumed_from_step": stored.steps_done}


def completed(attempt: Attempt, result: Result, links: Mapping[str, str]) -> Result:
    """With what differs each time that it is handed out: where its files are, the receipt and the warnings."""
    store, record = attempt.store, attempt.record
    folder = Path(store.root, attempt.job.name) if store and store.kind == "folder" else attempt.outputs.folder

    def located(entry: Mapping[str, Any]) -> dict[str, Any]:
        more = {"path": str(folder / entry["file"]), "url": links.get(entry["file"])}
        return {key: value for key, value in {**entry, **more}.items() if value is not None}

    timings = record.timings()
    return result | {
        "output_path": attempt.job.process.training_folder,
        "store": store and str(store),
        "loras": [located(lora) for lora in result["loras"]],
        "last_loras": [located(lora) for lora in result["last_loras"]],
        "samples": [located(sample) for sample in result["samples"]],
        "captions_path": record.captions and folder / record.captions.name,
        "tracking_url": record.tracking_url or result.get("tracking_url"),
        "timings": timings,
        "cost": _receipt(attempt, timings),
        "warnings": record.warnings[:MOST_WARNINGS],
    }


def _receipt(attempt: Attempt, timings: dict[str, float]) -> dict[str, Any]:
    price, seconds = attempt.record.price, sum(timings.values())
    seconds_before, usd_before = attempt.ledger.spent_before()
    usd = price.usd_per_hour * seconds / 3600 if price else None
    return {
        "gpu": attempt.record.gpu,
        "seconds": round(seconds, 3),
        "phases": timings,
        "usd_per_hour": price and price.usd_per_hour,
        "price_source": price and price.source,
        "usd": None if usd is None else round(usd, 6),
        "attempts": len(attempt.ledger.others) + 1,
        "total_seconds": round(seconds_before + seconds, 3),
        "total_usd": None if usd is None else round(usd_before + usd, 6),
    }
