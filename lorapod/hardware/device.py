"""Where a job trains. The CPU is never chosen in silence."""

from lorapod.config.checks import is_stock
from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.hardware import nvml
from lorapod.models import Model

ON_CPU = "No GPU was found, so this job trains on the CPU, which suits only small test models."
_MOST_GPUS = 64


def cuda_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def card_indexes(device: str) -> list[int]:
    """Return the indexes of the GPUs that `device` stands for. "cuda" is all that can train together."""
    if device != "cuda":
        return [] if device == "cpu" else [cuda_index(device)]
    indexes: list[int] = []
    for index in range(_MOST_GPUS):
        found = nvml.working_gpu(index)
        if found is None:
            break
        if found.is_mig_slice:  # NCCL cannot connect a slice to another device
            return indexes or [0]
        indexes.append(index)
    return indexes


def card_of(device: str) -> nvml.Gpu | None:
    return None if device == "cpu" else nvml.read_gpu(cuda_index(device))


def choose_device(model: Model, process: ProcessConfig) -> tuple[str, list[str]]:
    """The device, where "cuda" is several cards, and any warnings. Refuses what NVML shows to be hopeless, before
    anything is downloaded."""
    wanted = process.device
    card = card_of(wanted or "cuda")
    if card is not None:
        if process.train.dtype == "bf16":
            nvml.require_bf16(card.name, card.capability)
        uses_several = wanted in (None, "cuda") and len(card_indexes("cuda")) > 1
        return "cuda" if uses_several else f"cuda:{cuda_index(wanted or 'cuda')}", []
    if wanted not in (None, "cpu"):
        raise JobError(
            "gpu", f"device is {wanted}, but no such GPU was found: check nvidia-smi, or run on a GPU worker."
        )
    if is_stock(model, process.model):
        cause = "device is cpu" if wanted else "No GPU was found"
        raise JobError(
            "gpu",
            f"{cause}, and {model.key}'s stock weights are too large to train on a CPU: run on a GPU worker, or "
            "pass a small model as model_path.",
        )
    return "cpu", [] if wanted else [ON_CPU]
