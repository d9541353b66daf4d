"""The memory that the VAE and the text encoder need, and the batches in which they fit."""

import math
from dataclasses import dataclass

from lorapod.core.qtypes import QTYPES
from lorapod.hardware.machine import Machine
from lorapod.planning.setups import eight_bit_qtype
from lorapod.planning.workload import Bucket, Workload

_BATCH_PIXELS = 2**21  # two pictures of 1024 px
_TILE_PIXELS = 256**2
# Bytes for each pixel of each frame, beside the VAE's own activations.
_INPUT_BYTES = 20  # of a batch that is being encoded
_OUTPUT_BYTES = 12  # of a preview that is being decoded
_TILED_OUTPUT_BYTES = 24  # the same, with the tiles that it is joined from
_CONVERSION_BYTES = 40  # of a decoded preview, while it is converted to 8 bits
_VISION_BYTES_PER_PIXEL = 80  # of the controls that the text encoder sees
_DEQUANTISING_BYTES = 0.15e9  # for the layer of a quantised text encoder that is in use


@dataclass(frozen=True, kw_only=True)
class EncodingSetup:
    """One way to encode the dataset, and its peak memory."""

    pixels: int  # in a batch of the VAE
    prompts: int  # in a batch of the text encoder
    qtype: str | None  # of the text encoder
    device_bytes: int
    host_bytes: int


@dataclass(frozen=True, kw_only=True)
class TextEncoderMemory:
    """The bytes of a text encoder at one precision, if it encodes one prompt at a time."""

    qtype: str | None
    file_bytes: int  # before it is quantised
    weights: int
    linear: int  # the part of `weights` that can wait on the host
    largest_layer: int  # of that part
    loading: int  # the peak beyond the weights
    running: int  # likewise


def text_encoder_memories(workload: Workload, machine: Machine) -> list[TextEncoderMemory]:
    """List the text encoder's memory at each precision that the job allows."""
    text = workload.model.spec.text
    activations = _text_encoder_peak(workload, 1, None) - text.weight_bytes
    memories = []
    for qtype in _text_encoder_qtypes(workload, machine):
        saved = text.linear_bytes / 2 if qtype else 0
        sizes = {
            "file_bytes": text.weight_bytes,
            "weights": text.weight_bytes - saved,
            "linear": text.linear_bytes - saved,
            "largest_layer": _DEQUANTISING_BYTES,
            "loading": text.quantising_bytes if qtype else 0,
            "running": activations + (_DEQUANTISING_BYTES if qtype else 0),
        }
        memories.append(TextEncoderMemory(qtype=qtype, **{key: _for_job(workload, n) for key, n in sizes.items()}))
    return memories


def control_encoding_bytes(workload: Workload) -> int:
    """Return the VAE's peak activations, if it encodes one picture or clip at a time."""
    return _for_job(workload, _vae_activations(workload, 1))


def encoding_setups(workload: Workload, machine: Machine) -> list[EncodingSetup]:
    """List the ways to encode the dataset that the job allows, fastest first."""
    if workload.model.control_vision:
        batches = [(_BATCH_PIXELS, 4), (_BATCH_PIXELS // 2, 2), (1, 1)]
    else:
        batches = [(_BATCH_PIXELS, 16), (_BATCH_PIXELS // 2, 4), (1, 1)]
    return [
        _encoding_setup(workload, pixels, prompts, qtype)
        for qtype in _text_encoder_qtypes(workload, machine)
        for pixels, prompts in batches
    ]


def vae_bytes(workload: Workload) -> int:
    return _for_job(workload, workload.model.spec.vae_cost.weight_bytes)


def decoding_bytes(workload: Workload, preview: Bucket, *, tiled: bool) -> int:
    """Return the peak while a preview is decoded. It includes the VAE, which is loaded for each round of previews."""
    per_pixel = workload.model.spec.vae_cost.per_pixel(preview.frames).decoding
    all_pixels = preview.pixels * preview.frames
    if tiled:
        decoding = per_pixel * min(preview.pixels, _TILE_PIXELS) + _TILED_OUTPUT_BYTES * all_pixels
    else:
        decoding = per_pixel * preview.pixels + _OUTPUT_BYTES * all_pixels
    return vae_bytes(workload) + _for_job(workload, max(decoding, _CONVERSION_BYTES * all_pixels))


def _text_encoder_qtypes(workload: Workload, machine: Machine) -> list[str | None]:
    config = workload.process.model
    if config.qtype_te in QTYPES:
        qtype = config.qtype_te
    elif config.quantize_te:
        qtype = "qfloat8"
    else:
        qtype = eight_bit_qtype(machine)
    if config.quantize_te:
        return [qtype]
    if config.quantize_te is False or machine.is_cpu:
        return [None]
    return [None, qtype]


def _encoding_setup(workload: Workload, pixels: int, prompts: int, qtype: str | None) -> EncodingSetup:
    text_peak = _for_job(workload, _text_encoder_peak(workload, prompts, qtype))
    vae_peak = vae_bytes(workload) + _for_job(workload, _vae_activations(workload, pixels))
    host_bytes = 0
    if qtype:  # an encoder that is to be quantised is loaded to the host first
        host_bytes = _for_job(workload, workload.model.spec.text.weight_bytes)
    return EncodingSetup(
        pixels=pixels, prompts=prompts, qtype=qtype, device_bytes=max(text_peak, vae_peak), host_bytes=host_bytes
    )


def _text_encoder_peak(workload: Workload, prompts: int, qtype: str | None) -> float:
    text = workload.model.spec.text
    buckets = [*workload.buckets, *workload.previews]
    tokens = max(bucket.text_tokens + bucket.slot_tokens for bucket in buckets) + text.template_tokens
    seen_pixels = max(bucket.seen_pixels for bucket in buckets)
    activations = text.batch_bytes + prompts * (tokens * text.token_bytes + seen_pixels * _VISION_BYTES_PER_PIXEL)
    if not qtype:
        return text.weight_bytes + activations
    quantised_weights = text.weight_bytes - text.linear_bytes / 2
    return quantised_weights + max(activations + _DEQUANTISING_BYTES, text.quantising_bytes)


def _vae_activations(workload: Workload, batch_pixels: int) -> int:
    """Return the peak over all targets and controls, in batches of up to `batch_pixels`."""

    def batch_bytes(area: int, frames: int) -> int:
        batch_size = max(1, batch_pixels // (area * frames))
        per_pixel = workload.model.spec.vae_cost.per_pixel(frames).encoding + _INPUT_BYTES * frames
        return batch_size * area * per_pixel

    peaks = [batch_bytes(bucket.pixels, bucket.frames) for bucket in workload.buckets]
    if workload.model.starts_from_picture:  # a preview's start picture is encoded as a whole clip
        peaks += [batch_bytes(preview.pixels, preview.frames) for preview in workload.previews]
    for bucket in (*workload.buckets, *workload.previews):
        peaks += [batch_bytes(math.prod(size), 1) for size in bucket.controls]
    return max(peaks, default=0)


def _for_job(workload: Workload, stock_bf16_bytes: float) -> int:
    """Convert a figure for the stock encoders in bf16 to this job's encoders and dtype."""
    if workload.has_negligible_encoders:
        return 0
    return round(stock_bf16_bytes * workload.itemsize / 2)
