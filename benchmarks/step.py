"""Our step beside a bare diffusers and peft loop: `python -m benchmarks.step`.

Both train the same layers of the same FLUX, on the same shapes, with the same optimiser and clipping. Ours
runs as in a job, reading its batches from the encoder cache; the bare loop has one batch on the device.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline, FluxTransformer2DModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig

from lorapod.demo import write_photos
from lorapod.jobfile.schema import JobFile, Process
from lorapod.settings import Settings
from lorapod_trainer.assembly import assembled
from lorapod_trainer.job import Job, obtain_weights, plan_job, resolve_job
from lorapod_trainer.loop import Parts
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.tiny_flux import build_flux
from lorapod_trainer.training import find_start

TARGET = 1.05


def make_job(folder: Path, args: argparse.Namespace) -> Job:
    build_flux(
        folder / "model", num_layers=args.layers, num_single_layers=2 * args.layers, num_attention_heads=args.heads
    )
    write_photos(folder / "photos")
    for photo in (folder / "photos").iterdir():  # keep the square ones, so that every step has one shape
        if photo.stem not in ("astronaut", "camera"):
            photo.unlink()
    process = Process.model_validate(
        {
            "training_folder": str(folder),
            "device": args.device,
            "model": {"arch": "flux", "name_or_path": str(folder / "model"), "compile": False, "cuda_graphs": False},
            "network": {"linear": 16},
            "datasets": [{"folder_path": str(folder / "photos"), "resolution": args.resolution}],
            "train": {"steps": 10**6, "lr": 1e-4, "dtype": args.dtype, "gradient_checkpointing": args.checkpointing},
        }
    )
    return resolve_job(Settings.from_env(), JobFile(name="step", processes=[process]), process)


def bare_step(job: Job, parts: Parts) -> Callable[[], None]:
    """As diffusers' own training scripts do it: fp32 LoRA weights under autocast."""
    device, dtype = parts.stepper.denoiser.family.device, parts.stepper.denoiser.family.dtype
    model = FluxTransformer2DModel.from_pretrained(job.process.model.name_or_path, subfolder="transformer", dtype=dtype)
    model.to(device).requires_grad_(False).train()
    (lora,) = parts.stepper.denoiser.loras.values()
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=list(lora.layers)))
    cast_training_params(model)
    if job.process.train.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(map(torch.numel, parameters)) == sum(map(torch.numel, lora.parameters()))
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, eps=1e-6, fused=True)

    batch = parts.batches.at(0).map(lambda tensor: tensor.to(device))
    side, text = batch.latents.shape[-1], batch.conditioning.text
    latents = FluxPipeline._pack_latents(batch.latents.squeeze(2), 1, 16, side, side)
    fixed = {
        "guidance": torch.ones(1, device=device),
        "pooled_projections": text["pooled"],
        "encoder_hidden_states": text["sequence"],
        "txt_ids": torch.zeros(512, 3, device=device),
        "img_ids": FluxPipeline._prepare_latent_image_ids(1, side // 2, side // 2, device, dtype),
    }

    def step() -> None:
        noise, level = torch.randn_like(latents), torch.randn(1, device=device).sigmoid()
        noisy = ((1 - level) * latents + level * noise).to(dtype)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            prediction = model(hidden_states=noisy, timestep=level, **fixed).sample
        torch.autograd.backward(F.mse_loss(prediction.float(), noise - latents))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_a_step(step: Callable[[], None], steps: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if device != "cpu":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def measure(args: argparse.Namespace) -> list[tuple[float, float]]:
    """Seconds a step, ours and bare, for each pair. Which goes first alternates."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job, reporter = make_job(folder, args), Reporter(lambda event: None)
        settings = replace(Settings.from_env(), workspace=folder)
        job = obtain_weights(settings, job)
        parts = stack.enter_context(
            assembled(settings, job, find_start(job, plan_job(settings, job), reporter), reporter)
        )
        stream = stack.enter_context(contextlib.closing(parts.batches.stream()))
        (transformer,) = parts.stepper.denoiser.transformers.values()
        print(f"{transformer.num_parameters() / 1e6:.1f}M parameters, {vars(args)}")

        def ours() -> None:
            parts.meter.add(parts.stepper.step(list(itertools.islice(stream, 1))))

        steps, pairs = [ours, bare_step(job, parts)], []
        for pair in range(-1, args.pairs):  # the first is a warm-up
            times = {step: seconds_a_step(step, args.steps, args.device) for step in steps[:: (-1) ** (pair % 2)]}
            pairs.append((times[steps[0]], times[steps[1]]))
        return pairs[1:]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--layers", type=int, default=4, help="double blocks; there are twice as many single ones")
    parser.add_argument("--heads", type=int, default=12, help="of 32 features each")
    parser.add_argument("--resolution", type=int, default=256, help="at most 512")
    parser.add_argument("--steps", type=int, default=1, help="in each timing; raise it on a GPU")
    parser.add_argument("--pairs", type=int, default=60)
    return parser.parse_args(argv)


if __name__ == "__main__":
    pairs = measure(parse(sys.argv[1:]))
    low, ratio, high = statistics.quantiles([ours / bare for ours, bare in pairs])
    ours, bare = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"ours {ours:.4f} s, bare {bare:.4f} s a step")
    print(f"ratio {ratio:.3f} (quartiles {low:.3f} and {high:.3f}); target {TARGET}")
    sys.exit(ratio > TARGET)
