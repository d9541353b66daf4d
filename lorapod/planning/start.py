"""How long a job takes before its first step. The speeds here are assumed."""

from collections.abc import Collection

from lorapod.hardware.machine import Machine
from lorapod.models import Model
from lorapod.planning.timing import WARM_SHARE
from lorapod.planning.workload import Workload

SETUP_SECONDS = 30.0  # to fetch and install the worker on the stock image, which nothing else can run beside
INSTALL_SECONDS = 120.0  # to download and unpack the trainer's packages
_DOWNLOAD_BYTES_PER_SECOND = 0.3e9
_READ_BYTES_PER_SECOND = 1e9
_VAE_FLOPS_PER_PIXEL = 6e6
_VAE_SHARE = 0.3  # of the GPU's peak
_ITEM_SECONDS = 0.05


def download_seconds(model: Model, present: Collection[str], *, with_distilled: bool = False) -> float:
    """Estimate the download of the model's components, except those named in `present`."""
    sizes = model.gigabytes if with_distilled else model.components
    gigabytes = sum(size for name, size in sizes.items() if name not in present)
    return gigabytes * 1e9 / _DOWNLOAD_BYTES_PER_SECOND


def encoding_seconds(workload: Workload, machine: Machine, processes: int) -> float:
    """Estimate the encoding of the dataset, and the reading of the text encoder for it."""
    reading = text_encoder_seconds(workload)
    per_pixel = vae_seconds(workload, machine, 1)
    items = sum(
        bucket.distinct * (_ITEM_SECONDS + bucket.pixels * bucket.frames * per_pixel) for bucket in workload.buckets
    )
    if workload.model.starts_from_picture:  # each clip has a start clip of the same size
        items *= 2
    return reading + items / processes


def text_encoder_seconds(workload: Workload) -> float:
    """Estimate the reading of the text encoder."""
    if workload.has_negligible_encoders:
        return 0
    return workload.model.spec.text.weight_bytes / _READ_BYTES_PER_SECOND


def vae_seconds(workload: Workload, machine: Machine, pixels: int) -> float:
    """Estimate the encoding of this many pixels."""
    if workload.has_negligible_encoders:
        return 0
    return pixels * _VAE_FLOPS_PER_PIXEL / (_VAE_SHARE * machine.gpu.flops)


def loading_seconds(workload: Workload) -> float:
    """Estimate the reading of the transformers, whose files are in bf16."""
    return 2 * workload.block_parameters / _READ_BYTES_PER_SECOND


def overwriting_seconds(workload: Workload) -> float:
    """Estimate the reading of the distilled transformer for each round of previews, and of the trained one after it."""
    if not workload.previews_on_distilled:
        return 0
    return max(0, 2 * workload.preview_rounds - 1) * loading_seconds(workload)  # no training follows the last round


def compile_wait(workload: Workload, machine: Machine, compiling: float, meanwhile: float) -> float:
    """Estimate what the first step waits for, if another process can compile for `meanwhile` seconds before it."""
    if machine.is_cpu or workload.compile_cached:
        return compiling
    unfinished = max(0, compiling - meanwhile)
    loading_from_cache = WARM_SHARE * compiling
    return min(compiling, unfinished + loading_from_cache)
