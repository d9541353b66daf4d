"""A process that compiles a job's blocks ahead of the trainer. `lorapod.planning.precompile` starts it.

It makes a pass through single blocks, on random values. The compiled code goes to Inductor's cache on disk, where the
trainer finds it.
"""

import fcntl
import json
import math
from pathlib import Path

import torch

from lorapod.formats.plan import Plan
from lorapod.planning.planner import PlanResult
from lorapod.planning.precompile import PrecompileTask, Variant, read_task
from lorapod_trainer.families import family_of
from lorapod_trainer.model.attention_timing import Timings, time_backends, with_fastest
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.model.load import load_transformers
from lorapod_trainer.model.synthetic import RandomWeights, random_batch
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train.forward_backward import ForwardBackward


def with_attention(planned: PlanResult, device: torch.device, folder: Path | None) -> Plan:
    """Return the plan with its attention backend. With a precompile's `folder`, all processes get the same one."""
    if planned.plan.attention:
        return planned.plan
    if device.type != "cuda":
        return planned.plan.model_copy(update={"spare_attention": "math"})
    if folder is None:
        return with_fastest(planned.plan, time_backends(planned.workload, planned.plan, device))
    path = folder / "attention.json"
    with (folder / "attention.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the others wait, so they cannot disturb the timings either
        if not path.exists():
            path.write_text(json.dumps(time_backends(planned.workload, planned.plan, device)))
        timings: Timings = json.loads(path.read_text())
    return with_fastest(planned.plan, timings)


def compile_ahead(folder: Path, share: int) -> None:
    """Compile this process's share of the task that is in the folder."""
    task = read_task(folder)
    device = devices.open_device(task.plan_result.plan.device, devices.DTYPES[task.plan_result.plan.dtype])
    plan = with_attention(task.plan_result, device, folder)
    for variant in task.shares()[share]:
        _compile(task, plan, variant, device)
        devices.release_memory(device)


def _compile(task: PrecompileTask, plan: Plan, variant: Variant, device: torch.device) -> None:
    """Make a pass through a transformer that has only the variant's blocks, one of each kind."""
    workload = task.plan_result.workload
    model = workload.model
    process = workload.process
    expert = workload.trained[0]
    family = family_of(model)(model, {}, process.model.model_kwargs, device, devices.DTYPES[plan.dtype])
    depths = {key: int(graph == variant.graph) for graph, key in enumerate(family.depth_keys)}
    blocks = len(workload.architecture.graphs[variant.graph])
    loading_plan = plan.model_copy(update={"blocks": blocks, "offloaded_blocks": 0, "idle_expert": None})
    weights = RandomWeights({**task.config, **depths}, device)
    transformers = load_transformers(family, [expert], loading_plan, weights)

    changes = {"checkpointed_blocks": 0, "selective_blocks": blocks if variant.is_selective else 0, "cuda_graph": False}
    pass_plan = plan.model_copy(update={"buckets": [plan.buckets[0].model_copy(update=changes)]})
    denoiser = Denoiser(family, transformers, process, 0, pass_plan)
    items = math.ceil(process.train.batch_size / plan.processes)
    batch = random_batch(denoiser, expert, workload.sizes()[0], items)
    ForwardBackward(denoiser, process.train, Reporter(lambda event: None)).run([batch])
