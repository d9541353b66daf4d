"""Steps on a real card, with full-size random weights that are made on it: `python -m benchmarks.gpu`.

It needs no network. Each job runs as the planner would run it on the whole card, beside a bare diffusers loop.
Then the planner's estimates are checked against real peaks, with the card capped at 24 and 48 GB. A case for
which the time no longer suffices is reported as not measured, and one that fails does not stop the rest.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo.utils import counters

from benchmarks import full_size, kernels, planner
from benchmarks.bare import BareLoop, Step, interleaved
from benchmarks.tracing import Counts
from lorapod import events
from lorapod.gpu import GIB
from lorapod.models import MODELS
from lorapod.planning.cards import CARDS
from lorapod.planning.machine import this_machine
from lorapod.planning.planner import make_plan
from lorapod_trainer import hardware
from lorapod_trainer.imports import tune_libraries
from lorapod_trainer.reporter import Reporter

# Seconds a step on an H100: the target, and the goal.
SPEEDS = {("flux_dev", 1024): (0.45, 0.35), ("flux_dev", 512): (0.18, 0.10), ("qwen_image", 1024): (0.50, 0.35)}
CAPS = [(key, gigabytes) for key in ("flux_dev", "qwen_image") for gigabytes in (24, 48)]
_CONTEXT_BYTES = GIB // 2  # which a cap on torch's allocator does not count
_CAP_SECONDS, _SPEED_SECONDS, _COMPILE_SECONDS = 30, 40, 140  # that must be left to begin a case
_TINY_SCALE = 16


@dataclass(frozen=True)
class Finding:
    text: str
    missed: bool


@dataclass
class _Watched(Counts):
    seconds: float = 0


def _case(key: str, gigabytes: int, sides: list[int], args: argparse.Namespace, **model: bool) -> planner.Case:
    sections: dict[str, dict[str, Any]] = {
        "datasets": {"resolution": [side // _TINY_SCALE if args.tiny else side for side in sides]},
        "train": {"dtype": "fp32" if args.tiny else "bf16"},
        "model": model,
    }
    config = full_size.TINY_CONFIGS[MODELS[key].family] if args.tiny else {}
    return planner.Case(MODELS[key], gigabytes, sections=sections, config=config)


def check_cap(key: str, gigabytes: int, args: argparse.Namespace) -> Finding:
    """Not compiled, which would take minutes and need less."""
    case = _case(key, gigabytes, [512, 1024], args, compile=False, cuda_graphs=False)
    fit, cap = planner.plan_case(case), CARDS[planner.CARD_OF[gigabytes]].vram_bytes - _CONTEXT_BYTES
    title = f"{key} under {gigabytes} GB ({fit.plan.precision}, {fit.plan.offloaded_blocks} blocks offloaded)"
    with _capped(args.device, cap):
        peaks, step = planner.run_phases(case, fit, args.device, functools.partial(_watching, args.device))
    estimated = fit.plan.estimated_peak_bytes
    figures = (f"{phase} {size / GIB:.2f} GiB (estimate {estimated[phase] / GIB:.2f})" for phase, size in peaks.items())
    misses = planner.estimate_misses(fit, peaks)
    assert isinstance(step, _Watched)
    timed = f"one step of the largest bucket {step.seconds:.2f} s"
    return Finding(f"{title}: {', '.join([*figures, timed, *misses])}", missed=bool(misses))


def time_steps(key: str, side: int, args: argparse.Namespace) -> Finding:
    case, device = _case(key, 80, [side], args), args.device
    workload = planner.workload_of(case)
    machine = this_machine(str(device))
    if device.type == "cuda":  # this process's context is there already, which a job's reserve allows for
        machine = replace(machine, free_bytes=machine.free_bytes + _CONTEXT_BYTES)
    plan, seen = make_plan(workload, machine).plan, list[events.Event]()
    family = full_size.family_on(case.model, workload.process, device)
    stepper = full_size.stepper_for(family, workload.process, plan, case.full_config, Reporter(seen.append))
    bucket = workload.buckets[0]
    batch = full_size.random_batch(stepper, case.model.experts[0], bucket)

    with _watching(device) as counts:
        is_finite = all(stepper.step([batch]).isfinite() for _ in range(2))
    sides: list[Step] = [lambda: stepper.step([batch])]
    how = "its weights would not fit"
    if not (plan.qtype or plan.offloaded_blocks):
        sides.append(bare := BareLoop(stepper, batch, workload.process.network.lora_rank))
        how = "as it is" if _fits(bare) else "checkpointed, as it does not fit otherwise"
    rounds = interleaved(sides, args.pairs, args.steps, device)
    ours, *others = (statistics.median(times) for times in zip(*rounds, strict=True))
    beside = [f"{each:.3f} s, ratio {statistics.median(a / b for a, b in rounds):.2f}" for each in others]
    spread = f"{min(times[0] for times in rounds):.3f} to {max(times[0] for times in rounds):.3f}"
    profiled = [kernels.summary(kernels.kernels_of(sides[0]))] if device.type == "cuda" else []
    graphs, other = counters["stats"]["unique_graphs"], bucket.size[0] // 2
    stepper.step([full_size.random_batch(stepper, batch.expert, replace(bucket, size=(other, other + 32)))])
    recompiled = counters["stats"]["unique_graphs"] - graphs
    target, goal = SPEEDS[key, side]
    lines = [
        f"{key} at {bucket.size[0]} px: {ours:.3f} s a step, {spread} (H100: target {target}, goal {goal})",
        *profiled,
        f"bare loop: {''.join(beside) or 'not run'}; {how}",
        f"first two steps {counts.seconds:.0f} s, of them {stepper.passes.take_setup_seconds():.0f} s compiling",
        f"graphs compiled anew for a smaller bucket: {recompiled}",
        f"peak {counts.peak_bytes / GIB:.1f} GiB",
        f"estimated: {plan.estimated_seconds_per_step:.3f} s, {plan.estimated_peak_bytes['training'] / GIB:.1f} GiB",
        " ".join(stepper.denoiser.plan.reasons[1:]),
        *(event.message for event in seen if isinstance(event, events.Notice)),
        *(() if is_finite else ["The loss is not finite."]),
    ]
    is_slow = "H100" in machine.card.name and ours > target
    is_under = counts.peak_bytes > plan.estimated_peak_bytes["training"]
    return Finding("\n  ".join(lines), missed=is_slow or is_under or recompiled > 0 or not is_finite)


def _fits(bare: BareLoop) -> bool:
    with contextlib.suppress(torch.OutOfMemoryError):
        bare()
        bare()
        return True
    bare.model.enable_gradient_checkpointing()
    return False


@contextlib.contextmanager
def _capped(device: torch.device, size: int) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info(device)[1]), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@contextlib.contextmanager
def _watching(device: torch.device) -> Iterator[_Watched]:
    """A CPU's allocator keeps no peak, so there it stays 0."""
    counts = _Watched()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    started = time.perf_counter()
    yield counts
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        counts.peak_bytes = torch.cuda.max_memory_allocated(device)
    counts.seconds = time.perf_counter() - started


def findings(args: argparse.Namespace, started: float) -> Iterator[Finding]:
    """The speeds go first, as compiling takes the most time. Buckets of one model share its graphs."""
    speeds, caps = (SPEEDS if args.only != "caps" else ()), (CAPS if args.only != "speeds" else ())
    cases: list[tuple[Callable[[str, int, argparse.Namespace], Finding], tuple[str, int], int]] = [
        *((time_steps, case, _SPEED_SECONDS + _COMPILE_SECONDS * (case[1] == 1024)) for case in speeds),
        *((check_cap, case, _CAP_SECONDS) for case in caps),
    ]
    for run, (key, number), seconds in cases:
        hardware.release_memory(args.device)
        if time.monotonic() + seconds > started + 60 * args.minutes:
            yield Finding(f"{key}, {number}: not measured, for want of time. Raise --minutes.", missed=True)
            continue
        try:
            finding = run(key, number, args)
        except Exception:
            finding = Finding(f"{key}, {number}: failed\n{traceback.format_exc()}", missed=True)
        yield finding


def main(argv: list[str]) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small models on the CPU, to try the benchmark itself")
    parser.add_argument("--only", choices=["speeds", "caps"])
    parser.add_argument("--minutes", type=float, default=7.7)
    parser.add_argument("--steps", type=int, default=4, help="in each timing")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args(argv)
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("There is no CUDA card, so nothing can be measured. --tiny tries the benchmark on the CPU.")
    args.device = hardware.open_device("cpu" if args.tiny else "cuda:0", torch.bfloat16)
    print("A trial on the CPU, whose figures mean nothing" if args.tiny else torch.cuda.get_device_name(), end="")
    print(f"; torch {torch.__version__}")
    missed = False
    for finding in findings(args, started):
        print("MISSED " * finding.missed + finding.text, flush=True)
        missed = missed or finding.missed
    print(f"{time.monotonic() - started:.0f} s in all")
    return int(missed)


if __name__ == "__main__":
    tune_libraries()  # as in a job
    sys.exit(main(sys.argv[1:]))
