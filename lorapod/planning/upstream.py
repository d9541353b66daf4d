"""Concrete values for ostris/ai-toolkit, which has no 'automatic'."""

from dataclasses import replace
from typing import Any

from lorapod.core.errors import JobError
from lorapod.hardware.machine import Machine
from lorapod.planning.planner import MEMORY_KEYS, make_plan
from lorapod.planning.workload import Workload

_SHARE = 0.75  # of the memory: the arithmetic is of our trainer, and that one needs more


def peer_values(workload: Workload, machine: Machine) -> dict[str, Any]:
    """`gradient_checkpointing` is a key of `train`, and the rest of `model`. What the job sets is kept."""
    process = workload.process
    unset = dict.fromkeys(MEMORY_KEYS) | {"layer_offloading": False, "compile": False, "cuda_graphs": False}
    train = process.train.model_copy(update={"gradient_checkpointing": None})
    free = process.model_copy(
        update={"model": process.model.model_copy(update=unset), "train": train, "num_processes": 1}
    )
    smaller = replace(machine, free_bytes=round(machine.free_bytes * _SHARE))
    values: dict[str, Any]
    try:
        plan = make_plan(replace(workload, process=free, precision=None), smaller).plan
        values = {
            "gradient_checkpointing": plan.gradient_checkpointing,
            "quantize": plan.qtype is not None,
            "low_vram": plan.qtype is not None or plan.idle_expert == "host",
        }
        values |= {"qtype": f"{plan.qtype}|{plan.recovery_adapter}"} if plan.recovery_adapter else {}
    except JobError:
        values = dict.fromkeys(("gradient_checkpointing", "quantize", "low_vram", "layer_offloading"), True)
    given = process.model.model_dump(include={*MEMORY_KEYS, "compile"}, exclude_none=True)
    given |= process.train.model_dump(include={"gradient_checkpointing"}, exclude_none=True)
    if "quantize" in given:
        values.pop("qtype", None)
    return {key: value for key, value in (values | given).items() if key != "shard"}
