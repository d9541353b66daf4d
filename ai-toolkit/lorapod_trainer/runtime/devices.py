"""The device as torch sees it."""

import contextlib
import gc
import resource
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from lorapod.core import errors
from lorapod.core.errors import JobError
from lorapod.hardware import nvml

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_GPU_FULL = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # torch 2.11 on a MIG slice, while it writes its message
)


def open_device(name: str, dtype: torch.dtype) -> torch.device:
    """Prove that the device computes. A GPU that does not is an error, never a reason to use the CPU."""
    device = torch.device(name)
    if device.type != "cuda":
        return device
    device = torch.device("cuda", device.index or 0)
    with warnings.catch_warnings(record=True) as caught:  # torch gives some of its reasons as warnings
        warnings.simplefilter("always")
        try:
            torch.cuda.set_device(device)
            if dtype == torch.bfloat16:
                nvml.require_bf16(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
            torch.ones(8, device=device, dtype=dtype).sum().item()
        except (RuntimeError, AssertionError, AttributeError) as error:  # the last two from a build without CUDA
            if full := memory_error(error):
                raise full from error
            cause = " ".join(" ".join(map(str, [error, *(w.message for w in caught)])).split())[:600]
            raise JobError(
                "gpu",
                f"torch {torch.__version__} cannot use {name} ({cause}): use a host whose driver runs CUDA "
                f"{torch.version.cuda}, with an Ampere card or newer.",
            ) from None
    torch.cuda.reset_peak_memory_stats(device)
    return device


def use_cores(most: int) -> None:
    """For this thread's operations. Threads that start later, to read ahead or to save, get one core each.

    Each would otherwise start a team of its own. With more threads than cores, OpenMP sleeps between operations
    instead of spinning, and waking up can nearly double a step on the CPU.
    """
    torch.set_num_threads(min(torch.get_num_threads(), most))
    with ThreadPoolExecutor(1) as other:  # torch keeps a count for each thread, and the last one set for new ones
        other.submit(torch.set_num_threads, 1).result()


def memory_error(error: BaseException, only: torch.device | None = None) -> JobError | None:
    """With `only`, if it is that device's memory that ran out."""
    if isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _GPU_FULL):
        return errors.gpu_out_of_memory()
    if only is not None and only.type != "cpu":
        return None
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return JobError("out_of_memory", errors.OUT_OF_RAM)
    return None


@contextlib.contextmanager
def naming_memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if full := memory_error(error):
            raise full from error
        raise


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_memory(device: torch.device) -> int:
    """Bytes: the most VRAM that torch reserved, or on the CPU the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
