"""How long a planned job should take: by arithmetic, corrected by the jobs that have finished on such a card.

Format 1 of a timings file is `{"format": 1, "jobs": [{part: [estimated seconds, measured seconds]}]}`.
"""

import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from lorapod.curves import VALIDATION_PASSES, validation_every
from lorapod.files import write_whole
from lorapod.planning.encoders import TEXT_ENCODER_BYTES
from lorapod.planning.machine import Machine
from lorapod.planning.plan import Plan
from lorapod.planning.workload import Workload

FORMAT = 1
_KEPT_JOBS = 20
_FIXED_SECONDS = 30  # to start, to check the dataset and to upload the last save
_READ_BYTES_PER_SECOND = 1e9
_VAE_FLOPS_PER_PIXEL, _VAE_SHARE = 6e6, 0.3  # of the card's peak
_ITEM_SECONDS = 0.05
_FORWARD_SHARE = 0.45  # of a step
_UNQUOTED = ("weights", "captioning")  # these depend on a download, not on the job
_OWN_PARTS = ("compiling", "training", "previews")
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Timings(BaseModel):
    format: int = FORMAT
    jobs: list[dict[str, tuple[_Seconds, _Seconds]]] = []


@dataclass(frozen=True)
class Quote:
    parts: dict[str, float]  # seconds
    measured_jobs: int


def estimate(workload: Workload, machine: Machine, plan: Plan) -> dict[str, float]:
    weights = (
        2
        * len(workload.experts)
        * sum(layer.size for _, block in workload.architecture.blocks for layer in block.layers)
    )
    weights += 0 if workload.small_encoders else round(TEXT_ENCODER_BYTES[workload.model.family][0])
    per_pixel = 0 if workload.small_encoders else _VAE_FLOPS_PER_PIXEL / (_VAE_SHARE * machine.card.flops)
    encoding = sum(each.distinct * (_ITEM_SECONDS + each.pixels * each.frames * per_pixel) for each in workload.buckets)
    return {
        "other": _FIXED_SECONDS + weights / _READ_BYTES_PER_SECOND + encoding / plan.processes,
        "compiling": plan.estimated_compile_seconds,
        "training": workload.steps_left * plan.estimated_seconds_per_step * (1 + _validation_share(workload)),
        "previews": plan.estimated_preview_seconds,
    }


def _validation_share(workload: Workload) -> float:
    """Of the steps' own time."""
    process, train, experts = workload.process, workload.process.train, len(workload.trained)
    passes = VALIDATION_PASSES * experts / validation_every(process, experts) if process.validation else 0
    return _FORWARD_SHARE * passes / (train.batch_size * train.gradient_accumulation)


def quote(estimated: Mapping[str, float], timings: Path) -> Quote:
    """Each part is scaled by the median ratio of measured to estimated seconds."""
    jobs, parts = _read(timings).jobs, {}
    for part, seconds in estimated.items():
        ratios = [job[part][1] / job[part][0] for job in jobs if part in job]
        parts[part] = seconds * statistics.median(ratios or [1])
    return Quote(parts, len(jobs))


def remember(timings: Path, estimated: Mapping[str, float], phases: Mapping[str, float]) -> None:
    """`phases` are a finished job's."""
    phases = {**phases, "training": phases.get("training", 0) + phases.get("evaluating", 0), "evaluating": 0}
    measured = {part: phases.get(part, 0) for part in _OWN_PARTS}
    measured["other"] = sum(seconds for phase, seconds in phases.items() if phase not in (*_OWN_PARTS, *_UNQUOTED))
    job = {part: (estimated[part], seconds) for part, seconds in measured.items() if seconds > 0 < estimated[part]}
    if (stored := _read(timings)).format == FORMAT and "training" in job:  # a later release's file is left alone
        write_whole(timings, _Timings(jobs=[*stored.jobs, job][-_KEPT_JOBS:]).model_dump_json().encode())


def _read(path: Path) -> _Timings:
    try:
        values = json.loads(path.read_bytes())
        return _Timings(format=values["format"]) if values["format"] > FORMAT else _Timings.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError):
        return _Timings()
