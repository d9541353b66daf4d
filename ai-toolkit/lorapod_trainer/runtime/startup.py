"""Importing torch and the model libraries, which takes most of a cold start."""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from lorapod.hardware.machine import usable_cores
from lorapod.hub.environment import configure_hub
from lorapod.models import MODELS
from lorapod.process.standby import has_arguments

_COMPILER_OFF = "TORCHDYNAMO_DISABLE"  # torch reads it on each call of torch.compile


def tune_libraries() -> None:
    """Set the libraries' environment variables. Call this before their import, which reads each one once."""
    configure_hub()
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Buckets of many sizes would fragment fixed segments.
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number the GPUs as NVML does
    os.environ.setdefault(
        "TORCHINDUCTOR_COMPILE_THREADS", str(min(16, usable_cores()))
    )  # torch would count all host cores


def hide_unused_libraries() -> None:
    """Keep transformers and diffusers from importing SciPy where it is installed. That takes a seventh of the start.

    They work without it, and the worker's image does not have it.
    """
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]


def import_training(family: str | None = None) -> Any:
    """Import the training code, and a family's module if one is named. Return the module `run.main`."""
    with _without_garbage_collection():
        _import_bitsandbytes()
        training = importlib.import_module("lorapod_trainer.run.main")
        if family:
            importlib.import_module(f"lorapod_trainer.families.{family}")
    return training


def import_serving() -> Any:
    """Import the code that generates, and return the module `inference.serve`."""
    with _without_garbage_collection():
        _import_bitsandbytes()
        return importlib.import_module("lorapod_trainer.inference.serve")


def import_ahead() -> bool:
    """Import all that any job may need, until a standby trainer's job arrives. Return False if it must not wait."""
    for family in sorted({model.family for model in MODELS.values()}):
        if has_arguments():
            return True
        import_training(family)
    # If a library's import has opened a CUDA context, waiting would hold its VRAM.
    return has_arguments() or not _has_cuda_context()


def _has_cuda_context() -> bool:
    torch: Any = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return False
    return any(torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count()))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, and then hide the objects of any large import from it.

    The libraries create millions of objects, which the collector would walk again and again, and once more at exit.
    """
    modules_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before + 10:
            gc.freeze()
        gc.enable()


def _import_bitsandbytes() -> None:
    """Import bitsandbytes before diffusers and peft do, with `torch.compile` switched off.

    It applies `torch.compile` to its fallback kernels. That would import all of Inductor, which makes the imports
    about a quarter slower.
    """
    if "bitsandbytes" in sys.modules:
        return
    users_value = os.environ.get(_COMPILER_OFF)
    os.environ[_COMPILER_OFF] = "1"
    try:
        importlib.import_module("bitsandbytes")
    finally:
        if users_value is None:
            del os.environ[_COMPILER_OFF]
        else:
            os.environ[_COMPILER_OFF] = users_value
