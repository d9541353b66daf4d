"""Opening a device, measuring its memory, and recognising errors that mean that memory ran out."""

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
from lorapod_trainer.runtime.reporter import one_line

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_GPU_OUT_OF_MEMORY_TEXTS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # torch 2.11 on a MIG slice, while it writes its message
)


def open_device(name: str, dtype: torch.dtype) -> torch.device:
    """Return the device after checking that it computes. A broken GPU is an error, never a reason to use the CPU."""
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
            out_of_memory = memory_error(error)
            if out_of_memory:
                raise out_of_memory from error
            reasons = [str(error), *(str(warning.message) for warning in caught)]
            cause = one_line(" ".join(reasons), 600)
            raise JobError(
                "gpu",
                f"torch {torch.__version__} cannot use {name} ({cause}). Use a machine whose driver supports CUDA "
                f"{torch.version.cuda}, with an Ampere GPU or newer.",
            ) from None
    torch.cuda.reset_peak_memory_stats(device)
    return device


def use_cores(limit: int) -> None:
    """Let this thread's operations use at most `limit` cores, and those of later threads only one.

    A thread that reads ahead or saves would otherwise start an OpenMP pool of its own. With more threads than cores,
    OpenMP sleeps between operations instead of spinning, and waking up can nearly double a step on the CPU.
    """
    torch.set_num_threads(min(torch.get_num_threads(), limit))
    with ThreadPoolExecutor(1) as other:  # torch keeps a count for each thread, and the last one set for new ones
        other.submit(torch.set_num_threads, 1).result()


def memory_error(error: BaseException, only: torch.device | None = None) -> JobError | None:
    """Return a JobError if `error` means that memory ran out, and otherwise None.

    If `only` is a GPU, running out of host RAM does not count.
    """
    if isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _GPU_OUT_OF_MEMORY_TEXTS):
        return errors.gpu_out_of_memory()
    if only is not None and only.type != "cpu":
        return None
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return JobError("out_of_memory", errors.out_of_ram_message())
    return None


@contextlib.contextmanager
def naming_memory_errors() -> Iterator[None]:
    """Turn an error that means that memory ran out into a JobError that says so."""
    try:
        yield
    except Exception as error:
        out_of_memory = memory_error(error)
        if out_of_memory:
            raise out_of_memory from error
        raise


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_memory(device: torch.device) -> int:
    """Return the most bytes of VRAM that torch has reserved, or on the CPU the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
