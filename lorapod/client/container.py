"""What a worker needs for a model."""

import math
import os

from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.models import Model

CUDA_VERSION = "13.0"  # of the image's torch


def weights_gb(model: Model) -> float:
    return sum(model.components.values())


def disk_gb(model: Model) -> int:
    """For its weights, the captioner, caches and checkpoints."""
    return 10 * math.ceil((1.25 * weights_gb(model) + 45) / 10)


def require_image(given: str | None) -> str:
    if image := given or os.environ.get("LORAPOD_IMAGE"):
        return image
    raise JobError(
        "invalid_request",
        "There is no container image to start: in lorapod's folder, run `docker build -t YOU/lorapod .` and "
        f"`docker push YOU/lorapod`, with your Docker Hub name. Then {Advice.GIVE_THE_IMAGE} or set LORAPOD_IMAGE to "
        "YOU/lorapod.",
    )
