"""GPU facts from NVML. Unlike torch, it opens no CUDA context and so holds no VRAM."""

import asyncio
import contextlib
import importlib.util
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from lorapod.errors import JobError

GIB = 2**30
RELEASE_SECONDS = 30.0
_RELEASE_SLACK = GIB // 2  # a display or the driver may take a little meanwhile
_FIRST_BF16_CAPABILITY = 8
_NO_CARD = (
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_FOUND,
)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    driver_cuda: tuple[int, int]  # the newest CUDA version that the driver runs


def visible_card(index: int) -> str:
    """The driver's number or id for torch's cuda:`index`; "" if it is hidden."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(index)
    cards = visible.split(",")
    return cards[index].strip() if index < len(cards) else ""


def read_gpu(index: int = 0) -> Gpu | None:
    """The card that torch would call cuda:`index`. Raises if there is one but its driver is broken."""
    card = visible_card(index)
    if not card or card.startswith("-"):
        return None
    try:
        pynvml.nvmlInit()
        try:
            return _describe(card)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in _NO_CARD:
            return None
        raise JobError(
            "gpu", f"The GPU's driver does not answer ({error}): restart this worker, or use another host."
        ) from None


def _describe(card: str) -> Gpu:
    by_index = card.isdecimal()
    handle = pynvml.nvmlDeviceGetHandleByIndex(int(card)) if by_index else pynvml.nvmlDeviceGetHandleByUUID(card)
    total = free = 0
    # A card that is split (MIG) or shares the host's memory works, but does not tell.
    with contextlib.suppress(pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotSupported):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    driver = pynvml.nvmlSystemGetCudaDriverVersion()
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        total_bytes=total,
        free_bytes=free,
        capability=(major, minor),
        driver_cuda=(driver // 1000, driver % 1000 // 10),
    )


def working_gpu(index: int = 0) -> Gpu | None:
    """For callers to whom a broken driver is the same as no card."""
    try:
        return read_gpu(index)
    except JobError:
        return None


def gpu_report() -> dict[str, Any]:
    gpu = working_gpu()
    if gpu is None:
        return {"available": False}
    return {
        "available": True,
        "name": gpu.name,
        "total_gb": round(gpu.total_bytes / GIB, 2),
        "free_gb": round(gpu.free_bytes / GIB, 2),
    }


def torch_cuda_version() -> tuple[int, int] | None:
    """The CUDA version that the installed torch was built for, read without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    source = Path(spec.origin).with_name("version.py").read_text()
    match = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", source, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else None


def require_driver(gpu: Gpu) -> None:
    needed = torch_cuda_version()
    if needed is None:
        raise JobError(
            "gpu", f"The installed torch has no CUDA, so it cannot use the {gpu.name}: install a CUDA build."
        )
    # Within one major version, CUDA runs on older drivers.
    if gpu.driver_cuda[0] < needed[0]:
        raise JobError(
            "gpu",
            f"The driver of the {gpu.name} is too old: it runs CUDA {gpu.driver_cuda[0]}.{gpu.driver_cuda[1]} "
            f"and torch needs {needed[0]}.{needed[1]}, so update it, or on RunPod allow only CUDA "
            f"{needed[0]}.{needed[1]} and newer for the endpoint.",
        )


def require_bf16(name: str, capability: tuple[int, int]) -> None:
    if capability[0] < _FIRST_BF16_CAPABILITY:
        raise JobError(
            "gpu",
            f"The {name} has no native bf16 (compute capability {capability[0]}.{capability[1]}): use an "
            "Ampere card or newer, such as an A40, RTX 4090 or H100.",
        )


async def vram_returns(free_before: int, index: int, seconds: float) -> bool:
    """Wait for the driver to take back a dead process's memory; False if it does not."""
    deadline = time.monotonic() + seconds
    while (gpu := working_gpu(index)) is None or gpu.free_bytes < free_before - _RELEASE_SLACK:
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.1)
    return True
