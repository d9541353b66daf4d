"""The client's settings, and its access to the clock, RunPod, stores and the guard."""

import functools
import os
import threading
from pathlib import Path

from lorapod.client.guard_process import GuardProcess
from lorapod.client.job_store import JobStore
from lorapod.client.store_access import StoreAccess
from lorapod.client.sync import InterruptibleClock
from lorapod.core.clock import Clock
from lorapod.core.settings import Settings
from lorapod.core.short_cache import ShortCache
from lorapod.runpod_api import queue
from lorapod.runpod_api.http import Api
from lorapod.runpod_api.rest import Rest

_MAX_RETRY_SECONDS = 30.0
_POLLS_TO_SETTLE = 20
_GUARD = GuardProcess()  # shared by all clients, since an app may make a client for each job


class Services:
    """What the parts of one client share. RunPod's key is needed only once RunPod is used.

    Attributes:
        recent: The answers that are the same for every job, such as an endpoint's settings and the GPUs' prices.
    """

    def __init__(self, home: Path | None = None, clock: Clock | None = None) -> None:
        self.settings = Settings.from_env()
        self.home = home or self.settings.home
        self.clock = clock or InterruptibleClock()
        self.recent = ShortCache(self.clock)
        self.retry_seconds = min(self.settings.retry_seconds, _MAX_RETRY_SECONDS)
        self.poll_seconds = self.settings.poll_seconds
        self._apis: dict[str, Api] = {}
        self._apis_lock = threading.Lock()

    @property
    def settle_seconds(self) -> float:
        """How long RunPod may take to show a request whose reply was lost. After that, it counts as not received."""
        return _POLLS_TO_SETTLE * self.poll_seconds

    @functools.cached_property
    def rest(self) -> Rest:
        """RunPod's REST API, for pods, endpoints, volumes and the GPU catalogue."""
        return Rest(self._api(self.settings.runpod_api_url))

    def queue(self, endpoint: str) -> queue.Queue:
        """Return the job queue of the endpoint with that id."""
        return queue.Queue(self._api(self.settings.runpod_queue_url or queue.DEFAULT_URL), endpoint)

    def open_store(self, access: StoreAccess, job_name: str) -> JobStore:
        """Open a job's folder in its store. The caller closes it."""
        return JobStore(access, job_name, self.retry_seconds)

    def start_guard(self, job_folder: Path) -> None:
        """Run `guard.py` for a remote job, in a process that outlives this one."""
        _GUARD.watch(job_folder)

    def close(self) -> None:
        """Close the connections to RunPod. A later call opens new ones."""
        with self._apis_lock:
            for api in self._apis.values():
                api.close()
            self._apis.clear()
            vars(self).pop("rest", None)

    def _api(self, url: str) -> Api:
        """Return the one HTTP client for that address, which all threads share."""
        with self._apis_lock:
            if url not in self._apis:
                self._apis[url] = Api(url, os.environ.get("RUNPOD_API_KEY"), self.retry_seconds, clock=self.clock)
            return self._apis[url]
