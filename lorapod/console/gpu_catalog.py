"""Checking a typed GPU name against RunPod's catalogue."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from lorapod.client import Client
from lorapod.client.pasted_keys import RUNPOD_KEY
from lorapod.client.pod_options import parse_options
from lorapod.core.errors import JobError
from lorapod.runpod_api.catalog import find_gpu
from lorapod.runpod_api.rest import GpuType

_REFRESH_SECONDS = 60
_WAIT_SECONDS = 2  # The edit that starts a download waits this long for it. No other edit waits.


class GpuCatalog:
    """The catalogue as it was last downloaded. Without a key or a connection there is none, and any name passes."""

    def __init__(self, make_client: Callable[[], Client]) -> None:
        self._make_client = make_client
        self._gpus: list[GpuType] = []
        self._due_at = 0.0
        self._lock = threading.Lock()

    def problem_with(self, names: str) -> str | None:
        """Return a message if RunPod does not know one of the GPUs, or it cannot train. Otherwise, return None."""
        options = parse_options({"gpu": names})
        if not options.has_named_gpus or not os.environ.get(RUNPOD_KEY.variable):
            return None
        self._refresh_if_due()
        if not self._gpus:
            return None
        try:
            for name in options.gpu:
                find_gpu(self._gpus, name)
        except JobError as error:
            return str(error)
        return None

    def _refresh_if_due(self) -> None:
        with self._lock:
            if time.monotonic() < self._due_at:
                return
            self._due_at = time.monotonic() + _REFRESH_SECONDS
        download = threading.Thread(target=self._download, daemon=True)
        download.start()
        download.join(_WAIT_SECONDS)

    def _download(self) -> None:
        with contextlib.suppress(JobError), self._make_client() as client:  # The Start page reports such a failure.
            self._gpus = client.services.rest.gpu_types()
