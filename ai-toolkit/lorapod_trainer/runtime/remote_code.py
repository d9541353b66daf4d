"""Stops the model libraries from downloading kernels from the Hub and running them."""

import logging
import os
import sys


def forbid_hub_kernels() -> None:
    """Make the `kernels` package unimportable in this process, whatever the user's environment says.

    transformers, diffusers and bitsandbytes all fetch native code through that package, and work without it.
    It cannot be uninstalled, because transformers lists it as a requirement.
    """
    sys.modules["kernels"] = None  # type: ignore[assignment]
    # Without this, transformers asks for kernels whenever it loads a model, and fails when it finds no package.
    os.environ["USE_HUB_KERNELS"] = "0"
    # On some CPUs, bitsandbytes would warn that the package is missing and tell the user to install it.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
