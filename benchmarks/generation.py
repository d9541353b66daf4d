"""Measure generating: `python -m benchmarks.generation memory` or `warm`.

`memory` compares a plan's peaks with a trace at full size on the meta device, as `benchmarks.planner` does.
`warm` times requests to a worker that has the toy model loaded, each with another LoRA.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import logging
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import full_size, meta_encoders
from benchmarks.families import shapes_of
from benchmarks.full_size import META
from benchmarks.tracing import Counts, Trace
from lorapod.config.samples import PreviewRequest
from lorapod.core.files import atomic_write, sha256
from lorapod.demo import MODEL as TOY
from lorapod.formats.generation import AppliedLora, GenerationPlan, Placement
from lorapod.formats.lora_check import block_layers
from lorapod.formats.records import RESULT_KEY, StoredLora, StoredResult
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.hardware.machine import assumed_machine
from lorapod.hardware.nvml import GIB
from lorapod.models import MODELS, Model
from lorapod.planning.generation import plan_generation
from lorapod.planning.generation_workload import ASSUMED_RANK, GenerationWorkload, generation_workload
from lorapod.run_state.job_settings import settings_to_store
from lorapod.worker import actions
from lorapod.worker.dispatch import Worker
from lorapod_trainer.inference.generate import sample_latents
from lorapod_trainer.model import load
from lorapod_trainer.model.adapters.branches import with_branches
from lorapod_trainer.model.diffusion_model import DiffusionModel
from lorapod_trainer.transforms.streaming import move_streamed
from tests.support.generation import picture_of, random_lora

RAM_OF_GPU = {"H100": 125 * GIB, "RTX 4090": 46 * GIB}
WARM_REQUESTS = 9
WARM_TARGET = 1.2  # the time of a request, divided by that of its sampling


def compare_memory(model: Model, gpu: str) -> bool:
    """Print the peaks for one picture with one LoRA. Return whether none is underestimated."""
    size = {"width": 832, "height": 480, "frames": 81} if model.kind == "video" else {"width": 1024, "height": 1024}
    controls = (Path("control.png"),) * (model.needs_controls or model.starts_from_picture)
    lora = AppliedLora(name="lora", files={expert.component: Path("absent") for expert in model.experts})
    picture = picture_of("picture", lora, steps=25, controls=controls, **size)
    workload = generation_workload(model, full_size.preset_process(model), {}, [picture])
    plan = plan_generation(workload, replace(assumed_machine(KNOWN_GPUS[gpu], 1), ram_bytes=RAM_OF_GPU[gpu]))
    # One step has the peak of all. With a shift it is Euler's, as UniPC needs real values.
    traced = _trace(workload, plan, replace(picture.request, steps=1, shift=3))
    estimated = plan.estimated_peak_bytes
    phases = ", ".join(f"{name} {peak / GIB:.2f} ({estimated[name] / peak - 1:+.1%})" for name, peak in traced.items())
    print(
        f"{model.key} on {gpu}: {' '.join(plan.reasons)}\n  traced GiB (and the estimate's error): {phases}", flush=True
    )
    return all(peak <= estimated[name] for name, peak in traced.items())


@torch.no_grad()
def _trace(workload: GenerationWorkload, plan: GenerationPlan, request: PreviewRequest) -> dict[str, int]:
    """Run a warm request's phases, with the engine's own parts."""
    model = workload.model
    placement = plan.placement
    (bucket,) = workload.previews
    family = full_size.family_on(model, workload.process)
    encoders = meta_encoders.empty_encoders(model)
    shapes = block_layers(model, model.stock_config).items()
    layers = {name: _lora_layer(*shape) for name, shape in shapes}
    trace = Trace()
    empty = torch.utils._python_dispatch._disable_current_modes()(load.empty_transformer)  # it takes no memory
    takes_turns = placement.text_encoder == "disk"
    sizes = [(bucket.size, bucket.frames)] if model.starts_from_picture else [(size, 1) for size in bucket.controls]

    def load_model() -> tuple[DiffusionModel, Counts]:
        with trace.counting() as counts, mock.patch.object(load, "empty_transformer", empty):
            weights = full_size.RandomWeights(model.stock_config, META)
            transformers = load.load_transformers(family, model.experts, placement.as_plan(), weights)
            return DiffusionModel(family, transformers, placement.as_plan()), counts

    def encode_controls() -> Counts:
        with trace.counting() as counts:
            for (width, height), frames in sizes:
                family.encode_pixels(vae, torch.empty(1, 3, frames, height, width, device=META).to(family.vae_dtype))
        return counts

    with trace.counting():
        vae = full_size.random_vae(family)
    if takes_turns:
        of_controls = encode_controls()
    with trace.counting() as of_encoders:
        _place_encoders(encoders, placement, trace)
    if not takes_turns:
        diffusion, of_model = load_model()
        of_controls = encode_controls()
    with trace.counting() as of_text:
        shapes_of(model).encode(model, encoders[-1], bucket, 1)
    if takes_turns:
        encoders.clear()
        gc.collect()
        diffusion, of_model = load_model()
    transformers = diffusion.transformers

    with contextlib.ExitStack() as applied:
        with trace.counting() as sampling:
            for transformer in transformers.values():
                applied.enter_context(with_branches(transformer, layers, family.dtype, 1))
            controls = [torch.empty(1, *model.spec.latent.shape(*size), device=META) for size in sizes]
            config = transformers[model.experts[0]].config
            passes = 2 if model.uses_cfg else 1
            conditionings = [family.random_conditioning(config, 1, bucket.text_tokens, controls) for _ in range(passes)]
            latents = sample_latents(diffusion, request, conditionings, should_stop=lambda: False)
            assert latents is not None
            del conditionings, controls
        if plan.tiled_shapes:
            family.tile(vae)
        with trace.counting() as decoding:
            pixels = family.decode_latents(vae, latents)[0].float()
            ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte()
    return {
        "loading": max(of_encoders.peak_bytes, of_model.peak_bytes),
        "encoding": max(of_controls.peak_bytes, of_text.peak_bytes),
        "sampling": sampling.peak_bytes,
        "decoding": decoding.peak_bytes,
    }


def _lora_layer(height: int, width: int) -> dict[str, torch.Tensor]:
    return {"down": torch.empty(ASSUMED_RANK, width, device=META), "up": torch.empty(height, ASSUMED_RANK, device=META)}


def _place_encoders(encoders: list[Any], placement: Placement, trace: Trace) -> None:
    for encoder in encoders:
        qtype = placement.qtype_te if encoder is encoders[-1] else None
        if placement.text_encoder == "host":
            move_streamed(encoder, qtype, META)
        elif qtype:
            meta_encoders.quantise(encoder, qtype)
        for weight in encoder.parameters():
            trace.hold(weight)


async def time_warm_requests() -> list[float]:
    """Print the median time of requests through the handler, each with another LoRA, against their sampling.

    Return the ratios.
    """
    worker = Worker({"generate": actions.generate})
    toy = {"model_path": str(TOY), "width": 64, "height": 64, "config": {"train": {"dtype": "fp32"}}, "store": "store"}

    async def send(number: int, **params: object) -> tuple[float, float]:
        request = {"action": "generate", "model": "flux_dev", "params": toy | {"prompts": ["a red circle"]} | params}
        started = time.monotonic()
        result = await worker.handle({"id": str(number), "input": request})
        seconds = time.monotonic() - started
        assert result.get("finished"), result
        return seconds, sum(image["sampling_seconds"] for image in result["images"])

    cold, _ = await send(0)
    print(f"The first request took {cold:.1f} s.")
    numbers = itertools.count(1)
    ratios = []
    for param, pictures in itertools.product(("loras", "name"), (1, 4)):
        rows = []
        for number in itertools.islice(numbers, WARM_REQUESTS):
            file = random_lora("flux_dev", TOY, f"lora{number}", seed=number, rank=16).files["transformer"]
            source = str(file) if param == "loras" else _store_job(f"job{number}", file)
            rows.append(await send(number, seed=list(range(pictures)), **{param: source}))
        request, sampling = (1000 * statistics.median(column) for column in zip(*rows, strict=True))
        ratio = statistics.median(seconds / sampled for seconds, sampled in rows)
        print(f"By {param}, {pictures} picture(s): {request:.0f} ms, {ratio:.2f} times the {sampling:.0f} ms sampled.")
        ratios.append(ratio)
    worker.close()
    return ratios


def _store_job(name: str, lora: Path) -> str:
    """Put a finished job with this LoRA into the store, and return its name."""
    model = MODELS["flux_dev"]
    file = f"{name}.safetensors"
    process = full_size.preset_process(model)
    result = StoredResult(
        status="success",
        fingerprint={"model": model.key},
        sources={},
        settings=settings_to_store(model, process, has_pairs=False, has_own_prompts=False, uses_builtin_trainer=True),
        finished=True,
        steps_done=1,
        loras=[StoredLora(file=file, sha256=sha256(lora), bytes=lora.stat().st_size)],
    )
    atomic_write(Path("store", name, RESULT_KEY), result.dump())
    lora.rename(Path("store", name, file))
    return name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "warm"])
    parser.add_argument("--model", action="append", choices=MODELS, help="trace only this model; may be repeated")
    args = parser.parse_args()
    if args.what == "warm":
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["LORAPOD_WORKSPACE"] = folder
            logging.getLogger("lorapod").addHandler(logging.NullHandler())
            ratios = asyncio.run(time_warm_requests())
        return int(max(ratios) > WARM_TARGET)
    results = [compare_memory(MODELS[key], gpu) for key in args.model or MODELS for gpu in RAM_OF_GPU]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
