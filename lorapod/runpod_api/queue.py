"""A serverless endpoint's queue."""

from typing import Any
from urllib.parse import quote

from lorapod.runpod_api.http import Api, RefusedError

DEFAULT_URL = "https://api.runpod.ai/v2"
LONGEST_SECONDS = 7 * 24 * 3600  # of executionTimeout and of ttl


class Queue:
    def __init__(self, api: Api, endpoint: str) -> None:
        self._api, self._path, self._name = api, quote(endpoint, safe=""), f"endpoint {endpoint}"

    def run(self, body: dict[str, Any]) -> str:
        return self._api.call("POST", f"{self._path}/run", f"take the job for {self._name}", body, once=True)["id"]

    def status(self, job_id: str) -> dict[str, Any] | None:
        """None once RunPod has forgotten the job."""
        return self._api.find(f"{self._path}/status/{quote(job_id, safe='')}", "tell the job's status")

    def cancel(self, job_id: str) -> None:
        try:
            self._api.call("POST", f"{self._path}/cancel/{quote(job_id, safe='')}", "cancel the job")
        except RefusedError as error:
            if error.status != 404:
                raise

    def health(self) -> dict[str, dict[str, int]] | None:
        """None if there is no such endpoint."""
        return self._api.find(f"{self._path}/health", f"tell the state of {self._name}")
