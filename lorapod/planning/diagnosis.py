"""What to change when a job does not fit. Each change is suggested only if the job would fit after it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from lorapod.core.advice import key_or_label, param_name
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.hardware.machine import Machine, assumed_machine
from lorapod.hardware.nvml import GIB
from lorapod.planning.setups import MEMORY_KEYS
from lorapod.planning.workload import Bucket, Workload

FitCheck = Callable[[Workload, Machine], bool]
_RESOLUTION_STEP = 128
_MIN_RESOLUTION = 256
_ANY_RESOLUTION = 8192
_FRAME_COUNTS = (161, 81, 49, 33, 17, 9)
_UNLIMITED_RAM = 2**50


def why_nothing_fits(workload: Workload, machine: Machine, fits: FitCheck) -> str:
    largest = max(workload.buckets, key=lambda bucket: bucket.tokens)
    fixes = [
        *_setting_changes(workload, machine, fits),
        *_size_changes(workload, machine, largest, fits),
        *_machine_changes(workload, machine, fits),
    ]
    shape = f"{largest.size[0]}x{largest.size[1]}"
    if largest.frames > 1:
        shape += f" with {largest.frames} frames"
    problem = (
        f"{workload.model.key} at {shape} and {key_or_label('batch_size')} {workload.process.train.batch_size} does "
        f"not fit the {machine.free_bytes / GIB:.1f} GiB of free VRAM on the {machine.gpu.name}."
    )
    if not fixes:
        sizes = ", ".join(map(param_name, ("resolution", "num_frames", "batch_size")))
        return f"{problem} Try lowering {sizes} or {param_name('lora_rank')}."
    return f"{problem} To make the job fit, {', or '.join(fixes)}."


def _setting_changes(workload: Workload, machine: Machine, fits: FitCheck) -> Iterator[str]:
    process = workload.process
    given = [f"model.{key}" for key in MEMORY_KEYS if getattr(process.model, key) is not None]
    if process.train.gradient_checkpointing is not None:
        given.append("train.gradient_checkpointing")
    automatic = workload.with_settings(model=dict.fromkeys(MEMORY_KEYS), train={"gradient_checkpointing": None})
    if given and fits(automatic, machine):
        yield f"remove {' and '.join(given)} from its settings"
    if workload.previews and fits(replace(workload, previews=[]), machine):
        yield "make the previews smaller"
    if process.train.batch_size > 1 and fits(workload.with_settings(train={"batch_size": 1}), machine):
        yield f"lower {param_name('batch_size')}"


def _size_changes(workload: Workload, machine: Machine, largest: Bucket, fits: FitCheck) -> Iterator[str]:
    next_lower = int(math.sqrt(largest.pixels) - 1) // _RESOLUTION_STEP * _RESOLUTION_STEP
    for resolution in range(next_lower, _MIN_RESOLUTION - 1, -_RESOLUTION_STEP):
        if fits(workload.at_most(resolution, largest.frames), machine):
            yield f"lower {param_name('resolution')} to {resolution}"
            break
    for frames in _FRAME_COUNTS:
        if frames < largest.frames and fits(workload.at_most(_ANY_RESOLUTION, frames), machine):
            yield f"lower {param_name('num_frames')} to {frames}"
            break


def _machine_changes(workload: Workload, machine: Machine, fits: FitCheck) -> Iterator[str]:
    if fits(workload, replace(machine, ram_bytes=_UNLIMITED_RAM)):
        yield f"use a worker with more than {machine.ram_bytes / GIB:.0f} GiB of free RAM"
    larger = [gpu for gpu in KNOWN_GPUS.values() if gpu.vram_bytes > machine.free_bytes + GIB]
    for gpu in sorted(larger, key=lambda gpu: (gpu.vram_gib, -gpu.teraflops)):
        if fits(workload, assumed_machine(gpu, 1)):
            yield f"use an {gpu.name} or a larger GPU"
            break
