"""Compare the planner's memory estimates with traces of full-size jobs: `python -m benchmarks.planner`.

Each job is planned for a GPU, built by the trainer's own code, and run through every phase on the meta device.
`presets` plans each model's default job for the smallest GPUs that it is meant for. `shapes` plans other sizes,
batches and ranks for GPUs of 24, 48 and 80 GB. None of these jobs was used to set the planner's factors.
"""

import argparse
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from benchmarks import default_job, full_size, meta_encoders
from benchmarks.families import shapes_of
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

GPU_OF_SIZE = {16: "RTX A4000", 24: "RTX 4090", 48: "RTX A6000", 80: "H100"}
PEAK_TARGETS = {16: 13.5 * GIB, 24: 20 * GIB}
HOST_BYTES = 32 * GIB
FLUX_TERAFLOP = 170


@dataclass(frozen=True)
class Case:
    """A job and a GPU size. `sections` change the model's preset, and `config` its transformer's config."""

    model: Model
    gigabytes: int
    picture: Size = (2048, 2048)
    frames: int = 1
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    with_controls: bool = True  # if the model takes any

    @property
    def full_config(self) -> dict[str, Any]:
        return {**self.model.stock_config, **self.config}


@dataclass(frozen=True)
class Traced:
    peaks: dict[str, int]
    step: Counts  # of the largest bucket, once the optimiser has its state
    pinned_bytes: int


def plan_case(case: Case) -> PlanResult:
    """Plan an eager run on a host with 32 GiB of RAM. A trace is eager, so `benchmarks.stub` checks compiled runs."""
    machine = assumed_machine(KNOWN_GPUS[GPU_OF_SIZE[case.gigabytes]], 1)
    eager = {**case.sections.get("model", {}), "compile": False, "cuda_graphs": False}
    case = replace(case, sections={**case.sections, "model": eager})
    return make_plan(workload_of(case), replace(machine, ram_bytes=HOST_BYTES))


def workload_of(case: Case) -> Workload:
    """Describe the case for the planner. With controls, a model gets as many controls as it takes."""
    model = case.model
    workload = default_job.synthetic_workload(
        model,
        [case.picture],
        controls=model.max_controls if case.with_controls else 0,
        frames=case.frames,
        sections=case.sections,
        config=case.full_config,
    )
    return replace(workload, has_negligible_encoders=case.config is shapes_of(model).TINY_CONFIG)


def trace_case(case: Case, fit: PlanResult) -> Traced:
    trace = Trace()
    encoding = _encoding_peak(full_size.family_on(case.model, fit.workload.process), fit)
    empty = torch.utils._python_dispatch._disable_current_modes()(load.empty_transformer)  # it takes no memory
    with mock.patch.object(load, "empty_transformer", empty):
        peaks, step = run_phases(case, fit, full_size.META, trace.counting)
    return Traced({"encoding": encoding, **peaks}, step, trace.host_bytes)


def run_phases(
    case: Case, fit: PlanResult, device: torch.device, counting: Callable[[], AbstractContextManager[Counts]]
) -> tuple[dict[str, int], Counts]:
    """Run every phase after encoding, eagerly whatever the plan says. Return their peaks, and one step's counts."""
    workload = fit.workload
    train = workload.process.train
    buckets = [each.model_copy(update={"cuda_graph": False}) for each in fit.plan.buckets]
    plan = fit.plan.model_copy(update={"compile": False, "buckets": buckets})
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
    """Use as much memory as a preview does: run one forward pass, and decode its latents."""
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
    return max(_vae_peak(family, fit), _text_encoder_peak(family, fit))


def _vae_peak(family: Family, fit: PlanResult) -> int:
    buckets = fit.workload.buckets
    targets = {(bucket.size, bucket.frames) for bucket in buckets}
    controls = {(size, 1) for bucket in buckets for size in bucket.controls}
    if family.model.starts_from_picture:
        controls = {(preview.size, preview.frames) for preview in fit.workload.previews}
    with Trace().counting() as counts:
        vae = full_size.random_vae(family)
        for (width, height), frames in targets | controls:
            batch_size = max(1, fit.plan.encoding_pixels // (width * height * frames))
            batch = torch.empty(batch_size, 3, frames, height, width, device=full_size.META)
            family.encode_pixels(vae, batch.to(family.vae_dtype))
    return counts.peak_bytes


def _text_encoder_peak(family: Family, fit: PlanResult) -> int:
    encoders = meta_encoders.empty_encoders(family.model)
    trace = Trace()
    with trace.counting() as counts:
        if fit.plan.qtype_te:
            meta_encoders.quantise(encoders[-1], fit.plan.qtype_te)
        for encoder in encoders:
            for weight in encoder.parameters():
                trace.hold(weight)
        shapes_of(family.model).encode(family.model, encoders[-1], fit.workload.buckets[-1], fit.plan.encoding_prompts)
    return counts.peak_bytes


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
            if model.starts_from_picture:  # it cannot train on stills
                frames = max(frames, 5)
            yield Case(model, gigabytes, (2000, 2500), frames, sections)


def with_and_without_controls(cases: Iterable[Case]) -> Iterator[Case]:
    """Yield each case, and repeat it without controls if its model both generates and edits."""
    for case in cases:
        yield case
        if case.model.controls and not case.model.needs_controls:
            yield replace(case, with_controls=False)


def misses(case: Case, fit: PlanResult, traced: Traced) -> Iterator[str]:
    """Describe each target that the case misses."""
    estimated = fit.plan.estimated_peak_bytes
    peak = max(traced.peaks.values())
    for phase, size in traced.peaks.items():
        if size > estimated[phase]:
            yield f"the peak of {phase} is underestimated"
    if max(estimated[phase] for phase in traced.peaks) > 1.1 * peak:
        yield "the highest peak is overestimated by more than 10%"
    if peak > PEAK_TARGETS.get(case.gigabytes, peak):
        yield "the highest peak is above its target"
    if fit.plan.estimated_host_bytes > HOST_BYTES:
        yield "the RAM is above its target"
    if traced.step.syncs:
        yield "a step waits for the GPU"
    if case == Case(MODELS["flux_dev"], 80) and traced.step.flops > FLUX_TERAFLOP * 1e12:
        yield f"a step takes more than {FLUX_TERAFLOP} TFLOP"


def report(case: Case, fit: PlanResult, traced: Traced) -> str:
    plan = fit.plan
    largest = plan.buckets[-1]
    phases = ", ".join(
        f"{name} {size / GIB:.2f} ({plan.estimated_peak_bytes[name] / size - 1:+.1%})"
        for name, size in traced.peaks.items()
    )
    over = max(plan.estimated_peak_bytes.values()) / max(traced.peaks.values()) - 1
    return (
        f"{case.model.key} on {case.gigabytes} GB, {largest.width}x{largest.height}x{largest.frames}"
        f"{' with controls' if fit.workload.buckets[0].controls else ''}: "
        f"{plan.precision}, {plan.offloaded_blocks} blocks offloaded, "
        f"{largest.checkpointed_blocks} fully and {largest.selective_blocks} selectively checkpointed\n"
        f"  traced GiB (and the estimate's error): {phases}; the highest peak's error is {over:+.1%}\n"
        f"  RAM: {plan.estimated_host_bytes / GIB:.1f} GiB estimated, {traced.pinned_bytes / GIB:.1f} GiB pinned\n"
        f"  a step: {traced.step.flops / 1e12:.1f} TFLOP, {traced.step.uploaded_bytes / GIB:.1f} GiB uploaded "
        f"(plan {plan.offloaded_bytes_per_step / GIB:.1f}), "
        f"{traced.step.operations} operations, {traced.step.syncs} syncs"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["presets", "shapes"], help="which jobs to trace, as described above")
    parser.add_argument("--model", action="append", choices=MODELS, help="trace only this model; may be repeated")
    args = parser.parse_args()
    cases = presets() if args.cases == "presets" else shapes()
    missed = False
    for case in with_and_without_controls(cases):
        if args.model and case.model.key not in args.model:
            continue
        fit = plan_case(case)
        traced = trace_case(case, fit)
        print(report(case, fit, traced), flush=True)
        for text in misses(case, fit, traced):
            print(f"  MISSED: {text}", flush=True)
            missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
