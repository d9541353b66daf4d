"""What the VAE and the text encoder take, and the batches in which they fit.

The figures are for the stock encoders in bf16, from traces at 512 px and 1024 px.
"""

import math
from dataclasses import dataclass

from lorapod.core.qtypes import QTYPES
from lorapod.hardware.machine import Machine
from lorapod.planning.setups import eight_bits
from lorapod.planning.workload import Bucket, Workload

_BATCH_PIXELS = 2**21  # two pictures of 1024 px
_TILE_PIXELS = 256**2
# All weights, those of its Linears that are quantised, and activations for a batch and for each token of it.
TEXT_ENCODER_BYTES = {
    "flux": (9.771e9, 9.261e9, 40e6, 131_100),
    "wan": (11.362e9, 9.261e9, 34e6, 197_200),
    "qwen": (16.585e9, 15.489e9, 0, 146_000),
}


@dataclass(frozen=True, kw_only=True)
class Encoding:
    pixels: int
    prompts: int
    qtype: str | None
    device_bytes: int
    host_bytes: int


def encodings(workload: Workload, machine: Machine) -> list[Encoding]:
    """The fastest first."""
    base, with_pictures = workload.process.model, workload.model.max_controls > 0
    qtype = base.qtype_te if base.qtype_te in QTYPES else "qfloat8" if base.quantize_te else eight_bits(machine)
    automatic = [None] if machine.is_cpu else [None, qtype]
    batches = [(_BATCH_PIXELS, 4 if with_pictures else 16), (_BATCH_PIXELS // 2, 2 if with_pictures else 4), (1, 1)]
    return [
        _encoding(workload, pixels, prompts, each)
        for each in (automatic if base.quantize_te is None else [qtype if base.quantize_te else None])
        for pixels, prompts in batches
    ]


def vae_bytes(workload: Workload) -> int:
    return _scaled(workload, 0.168e9 if workload.model.family == "flux" else 0.254e9)


def decoding_bytes(workload: Workload, preview: Bucket, *, tiled: bool) -> int:
    """With the VAE itself, which is loaded for a round of previews."""
    per_pixel = 1540 if workload.model.family == "flux" else 3470 if preview.frames == 1 else 10_150
    pixels, clip = min(preview.pixels, _TILE_PIXELS) if tiled else preview.pixels, preview.pixels * preview.frames
    return vae_bytes(workload) + _scaled(workload, max(per_pixel * pixels + (24 if tiled else 12) * clip, 40 * clip))


def _encoding(workload: Workload, pixels: int, prompts: int, qtype: str | None) -> Encoding:
    def vae(area: int, frames: int) -> int:
        per_pixel = 1290 if workload.model.family == "flux" else 1940 if frames == 1 else 7480
        return max(1, pixels // (area * frames)) * area * (per_pixel + 20 * frames)

    buckets = [*workload.buckets, *workload.previews]
    views = [(bucket.pixels, bucket.frames) for bucket in workload.buckets]
    views += [(math.prod(size), 1) for bucket in buckets for size in bucket.controls]
    weights, linears, per_batch, per_token = TEXT_ENCODER_BYTES[workload.model.family]
    tokens = max(bucket.text_tokens for bucket in buckets) + 64 * (workload.model.family == "qwen")
    working = per_batch + prompts * (tokens * per_token + max(bucket.seen_pixels for bucket in buckets) * 80)
    if qtype:  # quantising Qwen's output head takes the most at once
        text = weights - linears / 2 + max(working + 0.15e9, 4.5e9 if workload.model.family == "qwen" else 0.4e9)
    else:
        text = weights + working
    return Encoding(
        pixels=pixels,
        prompts=prompts,
        qtype=qtype,
        device_bytes=max(
            _scaled(workload, text), vae_bytes(workload) + _scaled(workload, max(vae(*view) for view in views))
        ),
        host_bytes=_scaled(workload, weights if qtype else 0),
    )


def _scaled(workload: Workload, size: float) -> int:
    return 0 if workload.small_encoders else round(size * workload.itemsize / 2)
