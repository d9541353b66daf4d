"""The client's settings, and its ways to RunPod."""

import functools
import math
import os
from pathlib import Path

from lorapod.client.home import home_folder
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.runpod_api import queue
from lorapod.runpod_api.http import Api
from lorapod.runpod_api.rest import Rest

_PATIENCE_SECONDS = 30.0


class Services:
    def __init__(self, home: Path | None = None) -> None:
        self.home, self.settings = home or home_folder(), Settings.from_env()
        self.patience = min(self.settings.retry_seconds, _PATIENCE_SECONDS)
        try:
            self.poll_seconds = float(os.environ.get("LORAPOD_POLL_SECONDS") or 3)
        except ValueError:
            self.poll_seconds = math.nan
        if not 0 < self.poll_seconds <= 60:
            raise JobError("invalid_request", "LORAPOD_POLL_SECONDS must be a number above 0 and at most 60.")

    @property
    def settle_seconds(self) -> float:
        """After which something that RunPod may have been told, and does not show, counts as not told."""
        return 20 * self.poll_seconds

    @functools.cached_property
    def rest(self) -> Rest:
        return Rest(Api(self.settings.runpod_api_url, os.environ.get("RUNPOD_API_KEY"), self.patience))

    def queue(self, endpoint: str) -> queue.Queue:
        return queue.Queue(self._queues, endpoint)

    @functools.cached_property
    def _queues(self) -> Api:
        url = os.environ.get("RUNPOD_ENDPOINT_BASE_URL") or queue.DEFAULT_URL
        return Api(url, os.environ.get("RUNPOD_API_KEY"), self.patience)
