"""How large a dataset may be."""

from dataclasses import dataclass

from lorapod.core.errors import JobError


@dataclass(frozen=True, kw_only=True)
class Limits:
    dataset_bytes: int
    files: int
    pixels: int
    caption_bytes: int


class Budget:
    """What one job may still download or unpack."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._bytes = self._files = 0

    def check(self, *, files: int = 0, size: int = 0) -> None:
        if self._files + files > self.limits.files:
            raise JobError(
                "dataset",
                f"The dataset has more than {self.limits.files:,} files: send fewer, or raise the worker's "
                "LORAPOD_MAX_FILES.",
            )
        if self._bytes + size > self.limits.dataset_bytes:
            raise JobError(
                "dataset",
                f"The dataset is larger than {self.limits.dataset_bytes / 1e9:g} GB: send less, or raise the "
                "worker's LORAPOD_MAX_DATASET_GB.",
            )

    def spend(self, *, files: int = 0, size: int = 0) -> None:
        self.check(files=files, size=size)
        self._files += files
        self._bytes += size
