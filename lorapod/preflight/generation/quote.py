"""The plan that `generate` would make for a request, with a quote of its time and cost."""

import contextlib
from pathlib import Path
from typing import Any

from lorapod.bootstrap import trainer
from lorapod.config.checks import is_stock
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.notices import Notice, NoticeKind
from lorapod.core.settings import Settings
from lorapod.core.units import format_usd
from lorapod.formats.generation import GenerationPlan
from lorapod.hardware.device import choose_device, gpu_of_device
from lorapod.hardware.machine import Machine
from lorapod.planning.generation import estimate_generation, plan_generation
from lorapod.planning.generation_workload import generation_workload
from lorapod.planning.start import INSTALL_SECONDS, SETUP_SECONDS, download_seconds
from lorapod.preflight.generation.check import CheckedGeneration
from lorapod.preflight.generation.loras import check_headers
from lorapod.preflight.generation.pictures import local_files, order_pictures
from lorapod.preflight.generation.weights import GenerationWeights
from lorapod.process.generator import Generator

_OTHER_SECONDS = 3  # to read the store, fetch the LoRAs, and upload the last picture
_CPU_WARNING = "No GPU was found, so the pictures are generated on the CPU. That is practical only for small models."


def generation_device(checked: CheckedGeneration) -> tuple[str, list[str]]:
    """Return this machine's device for the request, and any warnings. Generating uses one GPU."""
    process = checked.process
    if gpu_of_device(process.device or "cuda") is None and is_stock(checked.model, process.model):
        raise JobError(
            "gpu",
            f"There is no GPU to use, and {checked.model.key}'s stock weights are too large for a CPU. Generate on a "
            f"GPU worker, or set {param_name('model_path')} to a small model.",
        )
    device, is_unasked_cpu = choose_device(checked.model, process)
    return "cuda:0" if device == "cuda" else device, [_CPU_WARNING] if is_unasked_cpu else []


def describe_plan(plan: GenerationPlan) -> dict[str, Any]:
    """Return a plan as a result has it."""
    return plan.placement.model_dump() | plan.model_dump(mode="json", exclude={"placement"})


def plan_warnings(checked: CheckedGeneration, plan: GenerationPlan) -> list[str]:
    """Warn if the planner, and not the request, has made a choice that changes the pictures."""
    placement = plan.placement
    asked = checked.process.model
    is_quantised = (placement.qtype and not asked.quantize) or (placement.qtype_te and not asked.quantize_te)
    if not (is_quantised or plan.tiled_shapes):
        return []
    change = "the weights are quantised" if is_quantised else "the VAE decodes in tiles"
    return [f"To fit this machine, {change}. The pictures differ a little from those of a larger GPU."]


def quote_generation(
    settings: Settings,
    checked: CheckedGeneration,
    machine: Machine,
    price: tuple[float | None, str | None],
    *,
    runs_elsewhere: bool = False,
    install_seconds: float | None = None,
    generator: Generator | None = None,
) -> dict[str, Any]:
    """Check the request's files that are on this machine, and return the result of the `plan` action.

    `price`, `runs_elsewhere` and `install_seconds` are as for `quote_job`. The worker's `generator` may have the
    model loaded. Nothing is fetched, so a LoRA that is not here counts as one of rank 64.
    """
    model = checked.model
    wanted = GenerationWeights.of(checked)
    weights: dict[str, Path] = {}
    with contextlib.suppress(JobError) if runs_elsewhere else contextlib.nullcontext():  # the worker may have them
        weights = wanted.find(settings)
    files = local_files(settings, checked, runs_elsewhere=runs_elsewhere)
    config = wanted.known_config(weights)
    warnings = [*checked.warnings, *check_headers(model, checked.stacks, files.loras, config)]
    if config is None:
        warnings.append(f"The base weights are not here, so the quote assumes the size of {model.title}'s own.")

    pictures = [each.picture for each in order_pictures(checked, files, Path())]
    workload = generation_workload(model, checked.process, weights, pictures)
    loaded = generator.placement_of(model.key, weights) if generator else None
    plan = plan_generation(workload, machine, loaded)
    is_loaded = plan.placement == loaded
    is_downloaded_again = runs_elsewhere and wanted.has_stock_sizes
    parts = {"weights": download_seconds(model, {} if is_downloaded_again else weights)}
    if install_seconds is None:
        install_seconds = 0 if runs_elsewhere or trainer.is_installed() else INSTALL_SECONDS
    if install_seconds:  # it runs beside the download
        parts["installing"] = max(0, install_seconds - parts["weights"]) + (SETUP_SECONDS if runs_elsewhere else 0)
    parts |= estimate_generation(workload, machine, plan, is_loaded=is_loaded)
    parts["other"] = _OTHER_SECONDS
    if not (machine.gpu.is_listed or machine.is_cpu):
        parts["sampling"] *= machine.gpu.teraflops / machine.gpu.surest_teraflops
        warnings.append(f"lorapod has no figures for the {machine.gpu.name}, so the quote assumes a very slow GPU.")

    usd_per_hour, price_source = price
    seconds = sum(parts.values())
    usd = None if usd_per_hour is None else round(usd_per_hour * seconds / 3600, 4)
    warnings += plan_warnings(checked, plan)
    warnings += _limit_warnings(seconds, checked.params.max_seconds or settings.max_seconds, usd, checked)
    return {
        "model": model.key,
        "pictures": len(pictures),
        "distilled": checked.distilled is not None,
        "was_loaded": is_loaded,
        "plan": describe_plan(plan),
        "quote": {
            "seconds": round(seconds, 1),
            "usd": usd,
            "basis": "arithmetic",
            "measured_jobs": 0,
            "parts": {part: round(value, 1) for part, value in parts.items()},
            "usd_per_hour": usd_per_hour,
            "price_source": price_source,
        },
        "warnings": list(dict.fromkeys(warnings)),
    }


def _limit_warnings(
    seconds: float, max_seconds: float | None, usd: float | None, checked: CheckedGeneration
) -> list[str]:
    def above(param: str, limit: str) -> str:
        name = param_name(param)
        return f"The quote is above {name} ({limit}), so pictures may be missing. Raise {name}, or ask for fewer."

    warnings: list[str] = []
    if max_seconds and seconds > max_seconds:
        warnings.append(Notice(NoticeKind.ABOVE_MAX_SECONDS, above("max_seconds", f"{max_seconds:g}")))
    max_usd = checked.params.max_cost_usd
    if usd and max_usd and usd > max_usd:
        warnings.append(above("max_cost_usd", format_usd(max_usd)))
    return warnings
