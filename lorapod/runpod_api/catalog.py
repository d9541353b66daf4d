"""Look-ups in RunPod's GPU catalogue, and its GPU types as the specs that the planner uses."""

import contextlib
import re
from dataclasses import replace

from lorapod.core.errors import JobError
from lorapod.core.suggestions import did_you_mean
from lorapod.core.validation import format_value
from lorapod.hardware.gpu_table import GpuSpec, find_gpu_spec, name_words, spec_for_gpu
from lorapod.runpod_api.rest import Endpoint, GpuType

_UNUSABLE = re.compile(r"AMD|Tesla|V100|\bT4\b|\b20[678]0\b|Quadro")  # no CUDA, or no native bf16
_ASSUMED_CAPABILITY = (8, 6)  # mid-range Ampere
_GIB_PER_LISTED_GB = 0.92  # some GPUs are listed in decimal gigabytes


def spec_of(gpu: GpuType) -> GpuSpec | None:
    """Return the planner's spec for a GPU type, or None if the trainer cannot use it.

    A GPU that the planner does not know is planned as a mid-range one, and quoted as the slowest.
    """
    if _UNUSABLE.search(gpu.id):
        return None
    try:
        spec = find_gpu_spec(gpu.id)
    except JobError:
        spec = replace(spec_for_gpu(gpu.id, _ASSUMED_CAPABILITY), vram_gib=_GIB_PER_LISTED_GB * gpu.memory)
    return replace(spec, name=gpu.id, vram_gib=min(spec.vram_gib, gpu.memory or spec.vram_gib))


def find_gpu(catalog: list[GpuType], name: str) -> GpuType:
    """Return the usable GPU type with this RunPod id, RunPod name or short name, such as "4090"."""
    matches = [gpu for gpu in catalog if name.strip().lower() in (gpu.id.lower(), gpu.name.lower())]
    with contextlib.suppress(JobError):
        full_name = find_gpu_spec(name).name.lower()
        matches += [gpu for gpu in catalog if gpu.id.lower() == full_name and _describes(name, gpu)]
    if not matches:
        names = [gpu.name or gpu.id for gpu in catalog if spec_of(gpu)]
        choices = f"Use auto by itself, or one or more of these, with commas between them: {', '.join(names)}."
        advice = f"{did_you_mean(name, names)} {choices}".strip()
        raise JobError("invalid_request", f"RunPod has no GPU called {format_value(name)}. {advice}")
    gpu = matches[0]
    if spec_of(gpu) is None:
        raise JobError(
            "invalid_request",
            f"The {gpu.id} cannot train in bf16. Choose an NVIDIA GPU of the Ampere generation or newer.",
        )
    return gpu


def _describes(name: str, gpu: GpuType) -> bool:
    """Tell whether every word of a typed name is true of the GPU. "A40 H100" and "2x H100" describe no GPU."""
    typed = re.sub(r"(?<=sxm)\d| (?=gb\b)", "", name.lower())  # "SXM5" is "SXM", and "80 GB" is "80GB".
    return name_words(typed) <= name_words(f"{gpu.id} {gpu.name} {gpu.memory:g}GB NVIDIA GeForce RTX GPU")


def price_per_hour(gpu: GpuType, market: str) -> float | None:
    """Return the dollars per GPU-hour on "secure", "community" or "serverless", or None if it is not offered there."""
    is_offered = getattr(gpu, market, True)  # the catalogue has no flag for serverless
    if not is_offered:
        return None
    return gpu.price.get(market) or None


def is_in_stock(gpu: GpuType, data_centers: list[str]) -> bool:
    """Tell whether a pod may be had in one of the data centres, or anywhere if none is given. Unknown counts as yes."""
    if gpu.availability is None:
        return True
    if not data_centers:
        return gpu.availability != "NONE"
    wanted = {name.upper() for name in data_centers}
    return any(center.id.upper() in wanted and center.availability != "NONE" for center in gpu.data_centers)


def gpus_of(catalog: list[GpuType], endpoint: Endpoint) -> list[GpuType]:
    """Return the usable GPU types that the endpoint's workers may get, in the order of its pools."""
    usable = [gpu for gpu in catalog if gpu.id not in endpoint.gpu.excluded_types and spec_of(gpu)]
    return [gpu for pool in endpoint.gpu.pools for gpu in usable if gpu.pool == pool]
