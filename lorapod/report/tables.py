"""The report's tables, as labels and values. A row with no value is left out."""

from collections.abc import Mapping
from typing import Any

from lorapod.config.checks import trained_experts, validation_every
from lorapod.core.units import format_duration, format_usd
from lorapod.formats.plan import precision_name
from lorapod.models.licences import describe_licence
from lorapod.report.summary import TrainingSummary
from lorapod.run_state.fingerprint import seed_of

Rows = dict[str, str]
ENDINGS = {
    "completed": "Finished",
    "early_stop": "Finished early, because the LoRA had begun to memorise its images",
    "deadline": "Unfinished: the job reached its time limit",
    "cost_cap": "Unfinished: the job reached its spending cap",
    "terminated": "Unfinished: the job was cancelled, or its worker was shut down",
}


def headline(trained: TrainingSummary, result: Mapping[str, Any]) -> Rows:
    cost = result["cost"]
    first = result["loss"].get("first")
    last = result["loss"].get("last")
    best = result["loss"].get("best_validation")
    return _without_empty(
        {
            "Trigger word": trained.trigger,
            "Steps": f"{trained.steps:,} of {result['steps_total']:,}",
            "Probe loss": None if first is None or last is None else f"{first:.4g} → {last:.4g}",
            "Lowest validation loss": None if best is None else f"{best:.4g}",
            "Time": _duration(cost["total_seconds"]),
            "Cost": _dollars(cost["total_usd"]),
        }
    )


def settings(trained: TrainingSummary) -> Rows:
    process = trained.process
    train = process.train
    network = process.network
    validation = process.validation
    accumulation = max(train.gradient_accumulation, train.gradient_accumulation_steps)
    resolutions = sorted({side for dataset in process.datasets for side in dataset.resolution})
    dropouts = sorted({dataset.caption_dropout_rate for dataset in process.datasets})
    every = validation_every(process, len(trained_experts(trained.model, process)))
    rows = {
        "Model": trained.model.key,
        "Weights": trained.own_weights or trained.model.makers_repo,
        "Model's licence": describe_licence(trained.model),
        "Adapter": network.is_lokr and f"LoKr with factor {network.lokr_factor}",
        "Rank": network.lora_rank if network.has_rank else "full",
        "Alpha": network.has_rank and f"{network.lora_alpha:g}",
        "Learning rate": f"{train.lr:g}, {train.lr_scheduler}",
        "Optimiser": train.optimizer,
        "Batch size": train.batch_size,
        "Gradient accumulation": accumulation > 1 and accumulation,
        "Resolutions": ", ".join(map(str, resolutions)),
        "Timestep sampling": train.timestep_type,
        "Caption dropout": ", ".join(f"{rate:g}" for rate in dropouts),
        "EMA decay": train.ema_config.use_ema and f"{train.ema_config.ema_decay:g}",
        "Validation": validation and f"every {every} steps, patience {validation.patience}",
        "Output preservation": train.diff_output_preservation and f"{train.diff_output_preservation_multiplier:g}",
        "Seed": str(seed_of(process)),
    }
    return {label: trained.text(value) for label, value in _without_empty(rows).items()}


def plan(result: Mapping[str, Any]) -> Rows:
    """List the plan's choices. The plan of ostris/ai-toolkit has few of these keys."""
    chosen = result["plan"]
    peak = result.get("peak_memory_bytes")
    parameters = result.get("trainable_parameters")
    processes = chosen.get("processes", 1)
    offloaded = chosen.get("offloaded_blocks")
    sharded = ", sharded" if chosen.get("sharded") else ""
    return _without_empty(
        {
            "Device": result["cost"]["gpu"] or chosen.get("device"),
            "Processes": processes > 1 and f"{processes}{sharded}",
            "Compute precision": chosen.get("dtype"),
            "Base weights": "qtype" in chosen and precision_name(chosen["qtype"], chosen.get("recovery_adapter")),
            "Gradient checkpointing": _yes_or_no(chosen.get("gradient_checkpointing")),
            "Offloaded blocks": offloaded and f"{offloaded} of {chosen['blocks']}",
            "Compiled": "compile" in chosen and _yes_or_no(chosen["compile"]),
            "Trained parameters": parameters and f"{parameters:,}",
            "Peak memory": peak and f"{peak / 2**30:.1f} GiB",
        }
    )


def timings_and_cost(result: Mapping[str, Any]) -> Rows:
    cost = result["cost"]
    rows = {phase.capitalize(): _duration(seconds) for phase, seconds in result["timings"].items()}
    rows["Price per hour"] = _dollars(cost["usd_per_hour"]) or "unknown"
    rows["This attempt"] = _time_and_cost(cost["seconds"], cost["usd"])
    if cost["attempts"] > 1:
        rows[f"All {cost['attempts']} attempts"] = _time_and_cost(cost["total_seconds"], cost["total_usd"])
    return rows


def _without_empty(values: Mapping[str, object]) -> Rows:
    return {label: str(value) for label, value in values.items() if value}


def _yes_or_no(value: object) -> str:
    return "yes" if value else "no"


def _time_and_cost(seconds: float, usd: float | None) -> str:
    return ", ".join(filter(None, (_duration(seconds), _dollars(usd))))


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    return format_duration(seconds)


def _dollars(usd: float | None) -> str | None:
    return None if usd is None else format_usd(usd)
