"""A task of generating as the planner sees it: sizes and counts, and no files."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorapod.config.schema import NetworkConfig, ProcessConfig
from lorapod.formats.generation import PictureTask
from lorapod.formats.lora_check import shapes_of
from lorapod.formats.lora_keys import contents_of, matrix_shape
from lorapod.formats.safetensors_header import HeaderError, read_header
from lorapod.models import Expert, Model
from lorapod.models.architecture import Architecture
from lorapod.planning.adapter_costs import trained_parameters
from lorapod.planning.job_plan import workload_of
from lorapod.planning.workload import Workload, preview_bucket

ASSUMED_RANK = 64  # of a LoRA whose file is not there yet


@dataclass(frozen=True, kw_only=True)
class GenerationWorkload(Workload):
    """A job that trains nothing, and whose `previews` are the pictures to generate."""

    prompts: int  # distinct ones, with the negative prompts
    swaps: int  # distinct stacks of LoRAs and strengths
    lora_values: int  # in the largest stack, as the device holds it
    lora_temporaries: int  # the most values that a layer's LoRA needs for one token while it runs

    @property
    def trained(self) -> list[Expert]:
        return []


def generation_workload(
    model: Model, process: ProcessConfig, weights: Mapping[str, Path], pictures: Sequence[PictureTask]
) -> GenerationWorkload:
    """Describe at least one picture for the planner. Weights and LoRAs that are not on the disk yet are assumed.

    Of `process`, only `train.dtype` and the `model` section count. The pictures' output paths do not count.
    """
    job = workload_of(model, process, None, weights, {}).with_settings(
        model={"assistant_lora_path": None, "compile": False, "shard": False},
        train={"batch_size": 1},
        network=NetworkConfig(),
        num_processes=1,
    )
    experts = {expert.component: expert for expert in model.experts}
    size_of = functools.cache(lambda component, path: _lora_size(model, job.architecture, experts[component], path))
    stacks = [[size_of(*file) for lora in picture.loras for file in lora.files.items()] for picture in pictures]
    prompts = {(picture.request.prompt, picture.request.controls) for picture in pictures}
    if model.uses_cfg:
        prompts |= {(p.request.negative, p.request.controls) for p in pictures if p.request.guidance > 1}
    return GenerationWorkload(
        model=model,
        process=job.process,
        architecture=job.architecture,
        buckets=[],
        previews=[preview_bucket(model, process, picture.request) for picture in pictures],
        steps_left=0,
        recovery=job.recovery,
        has_negligible_encoders=job.has_negligible_encoders,
        prompts=len(prompts),
        swaps=len({repr((picture.loras, picture.request.strength)) for picture in pictures}),
        lora_values=max(sum(values for values, _ in stack) for stack in stacks),
        lora_temporaries=max((temporaries for stack in stacks for _, temporaries in stack), default=0),
    )


def _lora_size(model: Model, architecture: Architecture, expert: Expert, path: Path) -> tuple[int, int]:
    """Count a file's values on the device, and the most that one of its layers needs for a token."""
    try:
        header = read_header(path)
    except (HeaderError, OSError):  # if it stays unreadable, the generating process says why
        return trained_parameters(NetworkConfig(linear=ASSUMED_RANK), architecture), ASSUMED_RANK
    values = 0
    temporaries = 0
    for layer in contents_of(header.tensors, model, expert).layers:
        shapes = shapes_of(layer, header)
        match [shapes.get("down"), shapes.get("up"), matrix_shape(shapes, "lokr_w1"), matrix_shape(shapes, "lokr_w2")]:
            case [(rank, width), (height, _), None, None]:
                values += rank * (len(layer.targets) * width + height)  # each part of a fused layer has all of `down`
                temporaries = max(temporaries, rank)
            case [None, None, (out_groups, in_groups) as w1, (out_width, _) as w2]:
                values += math.prod(w1) + math.prod(w2)
                temporaries = max(temporaries, (in_groups + out_groups) * out_width)
    return values, temporaries
