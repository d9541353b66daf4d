"""The CUDA version and the disk space that a worker's container needs."""

import math

from lorapod.models import Model

CUDA_VERSION = "13.0"  # The pinned torch is built for this version.


def weights_gb(model: Model) -> float:
    return sum(model.gigabytes.values())


def disk_gb(model: Model) -> int:
    """Return a disk size that holds the model's weights, the captioner, caches and checkpoints."""
    needed_gb = 1.25 * weights_gb(model) + 45
    return 10 * math.ceil(needed_gb / 10)
