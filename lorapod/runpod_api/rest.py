"""RunPod's REST v2: pods, endpoints, volumes and the catalogue. A pod's or an endpoint's `env` holds secrets."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from lorapod.core.validation import NullIsUnset
from lorapod.runpod_api.http import Api, RefusedError

CONSOLE = "https://console.runpod.io"


class _Reply(NullIsUnset, BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, hide_input_in_errors=True)


class Gpus(_Reply):
    id: str = ""
    pools: list[str] = []
    excluded_types: list[str] = []
    count: int = 1


class Pod(_Reply):
    id: str
    name: str = ""
    status: str = ""
    cost: float = 0  # an hour; 0 once it has stopped
    created_at: datetime | None = None
    gpu: Gpus = Gpus()
    env: dict[str, str] = Field(default={}, repr=False)
    mounts: dict[str, Any] = {}
    runtime: dict[str, Any] = {}
    ssh: dict[str, Any] = {}

    @property
    def has_ended(self) -> bool:
        return self.status in ("EXITED", "ERROR", "TERMINATED")

    @property
    def ssh_command(self) -> str | None:
        return (self.ssh.get("direct") or self.ssh.get("proxy") or {}).get("command")

    @property
    def gpu_use(self) -> float | None:
        """In percent."""
        each = [gpu["util"] for gpu in self.runtime.get("gpus") or [] if gpu.get("util") is not None]
        return sum(each) / len(each) if each else None


class Endpoint(_Reply):
    id: str
    name: str = ""
    image: str = ""
    disk: int = 0
    gpu: Gpus = Gpus()
    env: dict[str, str] = Field(default={}, repr=False)
    network_volumes: list[str] = []
    workers: dict[str, int] = {}
    timeout: int = 0


class GpuType(_Reply):
    id: str
    name: str = ""
    pool: str | None = None
    memory: float = 0
    secure: bool = True
    community: bool = True
    price: dict[str, float | None] = {}  # dollars a GPU-hour, by "secure", "community" and "serverless"


class Rest:
    def __init__(self, api: Api) -> None:
        self._api = api

    def gpu_types(self) -> list[GpuType]:
        return [GpuType.model_validate(each) for each in self._all("catalog/gpus", "gpus", "list its GPUs")]

    def create_pod(self, body: dict[str, Any]) -> Pod:
        return Pod.model_validate(self._api.call("POST", "pods", "start a pod", body, once=True))

    def pod(self, pod_id: str) -> Pod | None:
        found = self._api.find(_at("pods", pod_id), f"show pod {pod_id}")
        return found and Pod.model_validate(found)

    def pods(self) -> list[Pod]:
        return [Pod.model_validate(each) for each in self._all("pods", "pods", "list the pods")]

    def delete_pod(self, pod_id: str) -> None:
        try:
            self._api.call("DELETE", _at("pods", pod_id), f"remove pod {pod_id}")
        except RefusedError as error:
            if error.status != 404:
                raise

    def stop_pod(self, pod_id: str) -> None:
        self._api.call("POST", f"{_at('pods', pod_id)}/action", f"stop pod {pod_id}", {"action": "stop"})

    def pod_log(self, pod_id: str, since: str | None, seconds: float) -> Iterator[tuple[str, str]]:
        """Each line's time and text. Those of the very time `since` may come again."""
        headers = {"Last-Event-ID": since} if since else {}
        for event in self._api.events(f"{_at('pods', pod_id)}/logs", seconds, headers, tail=5000):
            if isinstance(event, dict):
                yield str(event.get("ts") or ""), str(event.get("line") or "")

    def endpoint(self, endpoint_id: str) -> Endpoint | None:
        found = self._api.find(_at("serverless", endpoint_id), f"show endpoint {endpoint_id}")
        return found and Endpoint.model_validate(found)

    def endpoints(self) -> list[Endpoint]:
        return [Endpoint.model_validate(each) for each in self._all("serverless", "endpoints", "list the endpoints")]

    def create_endpoint(self, body: dict[str, Any]) -> Endpoint:
        return Endpoint.model_validate(self._api.call("POST", "serverless", "create the endpoint", body, once=True))

    def update_endpoint(self, endpoint_id: str, body: dict[str, Any]) -> Endpoint:
        reply = self._api.call("PATCH", _at("serverless", endpoint_id), f"update endpoint {endpoint_id}", body)
        return Endpoint.model_validate(reply)

    def data_center_of(self, volume: str) -> str | None:
        """None if there is no such network volume."""
        found = self._api.find(_at("network-volumes", volume), f"show network volume {volume}")
        return found and found["dataCenter"]

    def _all(self, path: str, key: str, what: str) -> Iterator[Any]:
        query: dict[str, Any] = {}
        while True:
            page = self._api.call("GET", path, what, **query)
            yield from page.get(key) or []
            more = page.get("pagination") or {}
            if not more.get("hasNextPage") or query.get("cursor") == more["nextCursor"]:
                return
            query["cursor"] = more["nextCursor"]


def _at(collection: str, key: str) -> str:
    return f"{collection}/{quote(key, safe='')}"
