"""Full-size jobs traced on the meta device, beside the planner's estimates: `python -m benchmarks.planner`.

Each job is planned for a card, put together by the trainer's own code and run through every phase. `presets`
takes each model's defaults to the smallest GPUs that it is meant for. `shapes` takes other sizes, batches,
ranks and optimisers to 24, 48 and 80 GB. The planner's factors were read from none of these jobs.
"""

import argparse
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from benchmarks import default_job, full_size, meta_encoders
from benchmarks.tracing import Counts, Trace
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.hardware.machine import assumed_machine
from lorapod.hardware.nvml import GIB
from lorapod.models import MODELS, Model
from lorapod.models.sizes import Size
from lorapod.planning.planner import PlanResult, make_plan
from lorapod.planning.workload import Bucket, Workload
from lorapod_trainer.families import Family
from lorapod_trainer.model import load
from lorapod_trainer.train.step import Stepper

CARD_OF = {16: "RTX A4000", 24: "RTX 4090", 48: "RTX A6000", 80: "H100"}
PEAK_TARGETS = {16: 13.5 * GIB, 24: 20 * GIB}
HOST_BYTES = 32 * GIB
FLUX_TERAFLOP = 170


@dataclass(frozen=True)
class Case:
    model: Model
    gigabytes: int
    picture: Size = (2048, 2048)
    frames: int = 1
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def full_config(self) -> dict[str, Any]:
        return {**self.model.stock_config, **self.config}


@dataclass(frozen=True)
class Traced:
    peaks: dict[str, int]
    step: Counts  # of the largest bucket, once the optimiser has its state
    pinned_bytes: int


def plan_case(case: Case) -> PlanResult:
    """Plan an eager run, as a trace is one, on a host with 32 GiB of RAM. `benchmarks.stub` checks the others."""
    machine = assumed_machine(KNOWN_GPUS[CARD_OF[case.gigabytes]], 1)
    eager = {**case.sections.get("model", {}), "compile": False, "cuda_graphs": False}
    case = replace(case, sections={**case.sections, "model": eager})
    return make_plan(workload_of(case), replace(machine, ram_bytes=HOST_BYTES))


def workload_of(case: Case) -> Workload:
    """An edit model gets as many controls as it takes."""
    model = case.model
    workload = default_job.synthetic_workload(
        model,
        [case.picture],
        controls=model.max_controls,
        frames=case.frames,
        sections=case.sections,
        config=case.full_config,
    )
    return replace(workload, has_negligible_encoders=case.config is full_size.TINY_CONFIGS[model.family])


def trace_case(case: Case, fit: PlanResult) -> Traced:
    trace, encoding = Trace(), _encoding_peak(full_size.family_on(case.model, fit.workload.process), fit)
    empty = torch.utils._python_dispatch._disable_current_modes()(load.empty_transformer)  # it takes no memory
    with mock.patch.object(load, "empty_transformer", empty):
        peaks, step = run_phases(case, fit, full_size.META, trace.counting)
    return Traced({"encoding": encoding, **peaks}, step, trace.host_bytes)


def run_phases(
    case: Case, fit: PlanResult, device: torch.device, counting: Callable[[], AbstractContextManager[Counts]]
) -> tuple[dict[str, int], Counts]:
    """The peak of each phase that has the transformer, and a step. Eagerly, whatever the plan says."""
    workload, buckets = fit.workload, [each.model_copy(update={"cuda_graph": False}) for each in fit.plan.buckets]
    plan, train = fit.plan.model_copy(update={"compile": False, "buckets": buckets}), workload.process.train
    family = full_size.family_on(case.model, workload.process, device)
    with counting() as loaded:
        stepper = full_size.stepper_for(family, workload.process, plan, case.full_config)

    def step(bucket: Bucket, expert: int = -1) -> Counts:
        gc.collect()
        with counting() as counts:
            batch = full_size.random_batch(stepper, case.model.experts[expert], bucket, train.batch_size)
            stepper.step([batch] * train.gradient_accumulation)
        return counts

    *smaller, largest = workload.sizes()
    steps = [step(largest, expert) for expert in range(len(case.model.experts))]
    steps += map(step, (*smaller, largest))
    with counting() as previews:
        preview(stepper, workload.previews[0], tiled=plan.tiled_previews)
    training = max(counts.peak_bytes for counts in steps)
    return {"loading": loaded.peak_bytes, "training": training, "previews": previews.peak_bytes}, steps[-1]


@torch.no_grad()
def preview(stepper: Stepper, bucket: Bucket, *, tiled: bool) -> None:
    family = stepper.denoiser.family
    vae = full_size.random_vae(family)
    if tiled:
        family.tile(vae)
    batch = full_size.random_batch(stepper, family.model.experts[0], bucket)
    with stepper.released_weights(), stepper.denoiser.for_inference():
        stepper.loss(batch)
    family.decode_latents(vae, batch.latents)[0].float().clamp(-1, 1).add(1).mul(127.5)


@torch.no_grad()
def _encoding_peak(family: Family, fit: PlanResult) -> int:
    plan, buckets, pixels, text = fit.plan, fit.workload.buckets, Trace(), Trace()
    with pixels.counting() as views:
        vae = full_size.random_vae(family)
        for (width, height), frames in {(b.size, b.frames) for b in buckets} | {
            (c, 1) for b in buckets for c in b.controls
        }:
            count = max(1, plan.encoding_pixels // (width * height * frames))
            batch = torch.empty(count, 3, frames, height, width, device=full_size.META)
            family.encode_pixels(vae, batch.to(family.dtype))
    encoders = meta_encoders.empty_encoders(family.model)
    with text.counting() as prompts:
        if plan.qtype_te:
            meta_encoders.quantise(encoders[-1], plan.qtype_te)
        for encoder in encoders:
            for weight in encoder.parameters():
                text.hold(weight)
        meta_encoders.encode(family.model, encoders[-1], buckets[-1], plan.encoding_prompts)
    return max(views.peak_bytes, prompts.peak_bytes)


def presets() -> Iterator[Case]:
    yield from (Case(model, 24) for model in MODELS.values())
    yield from (Case(MODELS[key], 16) for key in ("flux_dev", "flux_schnell", "wan21_1b"))
    yield Case(MODELS["flux_dev"], 80)


def shapes() -> Iterator[Case]:
    variations: list[dict[str, Any]] = [
        {"datasets": {"resolution": [832]}, "network": {"linear": 12}},
        {"datasets": {"resolution": [544]}, "train": {"batch_size": 4, "gradient_accumulation": 2}},
        {"datasets": {"resolution": [1120]}, "network": {"linear": 40}, "train": {"ema_config": {"use_ema": True}}},
    ]
    for row, model in enumerate(MODELS.values()):
        for column, gigabytes in enumerate((24, 48, 80)):
            sections = variations[(row + column) % 3]
            frames = 25 if model.kind == "video" and sections is variations[0] else 1
            yield Case(model, gigabytes, (2000, 2500), frames, sections)


def estimate_misses(fit: PlanResult, peaks: Mapping[str, int]) -> list[str]:
    estimated, peak = fit.plan.estimated_peak_bytes, max(peaks.values())
    under = [f"{phase} is underestimated" for phase, size in peaks.items() if size > estimated[phase]]
    return under + ["over by more than 10%"] * (max(estimated[phase] for phase in peaks) > 1.1 * peak > 0)


def misses(case: Case, fit: PlanResult, traced: Traced) -> list[str]:
    peak = max(traced.peaks.values())
    checks = {
        "peak above its target": peak > PEAK_TARGETS.get(case.gigabytes, peak),
        "host above its target": fit.plan.estimated_host_bytes > HOST_BYTES,
        "host syncs": traced.step.syncs > 0,
        "arithmetic above its target": case == Case(MODELS["flux_dev"], 80)
        and traced.step.flops > FLUX_TERAFLOP * 1e12,
    }
    return estimate_misses(fit, traced.peaks) + [text for text, failed in checks.items() if failed]


def report(case: Case, fit: PlanResult, traced: Traced) -> str:
    plan, largest = fit.plan, fit.plan.buckets[-1]
    phases = ", ".join(
        f"{name} {size / GIB:.2f} ({plan.estimated_peak_bytes[name] / size - 1:+.1%})"
        for name, size in traced.peaks.items()
    )
    over = max(plan.estimated_peak_bytes.values()) / max(traced.peaks.values()) - 1
    return (
        f"{case.model.key} on {case.gigabytes} GB, {largest.width}x{largest.height}x{largest.frames}: "
        f"{plan.precision}, {plan.offloaded_blocks} offloaded, "
        f"{largest.checkpointed_blocks}+{largest.selective_blocks} checkpointed\n"
        f"  GiB: {phases}; peak {over:+.1%}; host {plan.estimated_host_bytes / GIB:.1f}, "
        f"of it {traced.pinned_bytes / GIB:.1f} pinned\n"
        f"  a step: {traced.step.flops / 1e12:.1f} TFLOP, {traced.step.uploaded_bytes / GIB:.1f} GiB uploaded "
        f"(plan {plan.offloaded_bytes_per_step / GIB:.1f}), "
        f"{traced.step.operations} operations, {traced.step.syncs} syncs"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["presets", "shapes"])
    parser.add_argument("--model", action="append", choices=MODELS)
    args, missed = parser.parse_args(), False
    for case in presets() if args.cases == "presets" else shapes():
        if case.model.key in (args.model or MODELS):
            traced = trace_case(case, fit := plan_case(case))
            print(report(case, fit, traced), *(found := misses(case, fit, traced)), sep="\n  MISSED: ", flush=True)
            missed = missed or bool(found)
    sys.exit(missed)
