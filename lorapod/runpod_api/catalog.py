"""RunPod's GPU types as cards that a job can be planned for."""

import contextlib
import re
from dataclasses import replace

from lorapod.core.errors import JobError
from lorapod.core.validation import shown
from lorapod.hardware.gpu_table import GpuSpec, card_for, named_gpu
from lorapod.runpod_api.rest import Endpoint, GpuType

_UNUSABLE = re.compile(r"AMD|Tesla|V100|\bT4\b|\b20[678]0\b|Quadro")  # no CUDA, or no native bf16


def card_of(gpu: GpuType) -> GpuSpec | None:
    """None for one that the trainer cannot use. One that the planner does not know is taken for a middling one."""
    if _UNUSABLE.search(gpu.id):
        return None
    try:
        card = named_gpu(gpu.id)
    except JobError:
        card = replace(card_for(gpu.id, (8, 6)), vram_gib=0.92 * gpu.memory)  # some count in decimal gigabytes
    return replace(card, name=gpu.id, vram_gib=min(card.vram_gib, gpu.memory or card.vram_gib))


def find_gpu(catalog: list[GpuType], name: str) -> GpuType:
    """By RunPod's id or name for it, or by a short name such as "4090"."""
    wanted = [name.strip().lower()]
    with contextlib.suppress(JobError):
        wanted.append(named_gpu(name).name.lower())
    found = next((gpu for text in wanted for gpu in catalog if text in (gpu.id.lower(), gpu.name.lower())), None)
    if found is None:
        names = ", ".join(gpu.name or gpu.id for gpu in catalog if card_of(gpu))
        raise JobError("invalid_request", f"RunPod has no GPU called {shown(name)}: use auto, or one of {names}.")
    if card_of(found) is None:
        raise JobError("invalid_request", f"The {found.id} cannot train in bf16: take an NVIDIA card from Ampere on.")
    return found


def hourly(gpu: GpuType, market: str) -> float | None:
    """Dollars a GPU-hour on "secure", "community" or "serverless"; None where it is not on offer."""
    return (gpu.price.get(market) or None) if getattr(gpu, market, True) else None


def gpus_of(catalog: list[GpuType], endpoint: Endpoint) -> list[GpuType]:
    """Those that its workers may have, with the first pool's first."""
    usable = [gpu for gpu in catalog if gpu.id not in endpoint.gpu.excluded_types and card_of(gpu)]
    return [gpu for pool in endpoint.gpu.pools for gpu in usable if gpu.pool == pool]
