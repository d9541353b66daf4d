"""The stand-in's HTTP server, with RunPod's routes, keys and limits."""

import itertools
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import ValidationError

from lorapod.client import stock_image
from tests.support.cloud import bodies
from tests.support.cloud.bodies import RefusalError
from tests.support.cloud.endpoints import Endpoint
from tests.support.cloud.machines import IMAGE, Machine
from tests.support.cloud.pods import Pod
from tests.support.cloud.rate_limits import RateLimits
from tests.support.cloud.webhooks import Webhooks
from tests.support.server import Server

KEY, QUEUE_ONLY_KEY = "the-runpod-key", "the-key-for-queues"
LOSE_REQUEST, LOSE_REPLY = "lose the request", "lose the reply"
_LARGEST_BODY, _PAGE = 10_000_000, 3


class RunPod(Server):
    request_queue_size = 512

    def __init__(self, folder):
        self.folder, self.lock, self.closed = folder, threading.RLock(), threading.Event()
        self.image_env = {}  # what the image itself sets, and no caller can see
        self.pythons = {IMAGE: sys.executable}  # by the images that can be pulled
        self.catalog, self.volumes, self.sold_out = bodies.catalog(), {"vol1": "EU-RO-1"}, set()
        self.only_in = {}  # GPU id -> the data centres that have it. Any other GPU is in all of them.
        self.has_balance = True
        self.has_workers = True  # If it is False, no process is started, and an idle worker is given no job.
        self.markup, self.pod_key_may = 1, {"GET", "POST", "DELETE"}
        self.endpoints, self.pods, self.machines = {}, {}, []  # removed pods stay here, as TERMINATED
        self.calls, self._faults, self._ids = [], [], itertools.count(1)
        self.webhooks = Webhooks(self)
        self.rate_limits = RateLimits()
        super().__init__(_Handler)
        self.env = {
            "RUNPOD_API_KEY": KEY,
            "RUNPOD_ENDPOINT_BASE_URL": f"{self.url}/ai/v2",
            "LORAPOD_RUNPOD_API_URL": f"{self.url}/v2",
        }
        threading.Thread(target=self._tick, daemon=True).start()

    def __exit__(self, *args):
        with self.lock:
            self.closed.set()
            for machine in self.machines:
                machine.kill()
        super().__exit__(*args)

    @property
    def pods_left(self):
        return [pod for pod in list(self.pods.values()) if pod.status != "TERMINATED"]

    def fail(self, call, *faults):
        """Make the next calls that match, such as "POST /v2/pods", fail. A fault is a status or a LOSE_ constant."""
        self._faults += [(call, fault) for fault in faults]

    def add_endpoint(self, endpoint_id, **settings):
        usual = {"name": endpoint_id, "type": "QUEUE", "image": IMAGE, "gpu": {"pools": ["ADA_80_PRO"]}, "disk": 200}
        body = usual | {"scaling": {"type": "QUEUE_DELAY", "queueDelay": 4}, "workers": {"max": 1}} | settings
        settings = bodies.NewEndpoint.model_validate(body).model_dump(by_alias=True)
        if settings["scaling"]["type"] == "REQUEST_COUNT":
            del settings["workers"]["idleTimeout"]
        with self.lock:
            return self.endpoints.setdefault(endpoint_id, Endpoint(self, endpoint_id, settings))

    def add_pod(self, body):
        with self.lock:
            pod = Pod(self, f"pod{next(self._ids)}", body)
            return self.pods.setdefault(pod.id, pod)

    def add_stock_image(self, python):
        self.pythons[stock_image.IMAGE] = python

    def boot(self, image, args, env):
        """Start a container. As on RunPod, `args` replaces the image's CMD."""
        command = args or ("python -m rp_handler" if image == IMAGE else "python")
        disk = self.folder / f"machine{next(self._ids)}"
        self.machines.append(Machine(disk, command, self.image_env | env, self.pythons[image]))
        return self.machines[-1]

    def fault_for(self, call):
        with self.lock:
            self.calls.append(call)
            found = next((each for each in self._faults if re.fullmatch(each[0], call)), None)
            return found and self._faults.pop(self._faults.index(found))[1]

    def answer(self, method, path, key, body, query):
        match method, path:
            case _, ["workers", endpoint, *rest]:
                return self._for_worker(self.endpoints[endpoint], rest, body)
            case _, ["ai", "v2", endpoint, *rest] if key in (KEY, QUEUE_ONLY_KEY):
                return self._for_queue(method, _found(self.endpoints, endpoint), rest, body)
            case _, ["v2", *rest] if key == KEY:
                return self._for_rest(method, rest, body, query)
            case _, ["v2", "pods", pod, *rest] if key == _found(self.pods, pod).key and method in self.pod_key_may:
                return self._for_pod(method, pod, rest, body)
        raise RefusalError(403 if key == QUEUE_ONLY_KEY or key.startswith("the-key-of") else 401, "unauthorized")

    def _for_worker(self, endpoint, path, body):
        match path:
            case ["job-take", worker]:
                return endpoint.take(worker) if self.has_workers else None
            case ["job-stop", worker]:
                return endpoint.stops(worker)
            case ["job-done", _, job]:
                return endpoint.done(job, body)
        return {}

    def _for_queue(self, method, endpoint, path, body):
        match method, path:
            case "POST", ["run"]:
                return endpoint.run(body)
            case "GET", ["status", job]:
                return endpoint.status(job)
            case "POST", ["cancel", job]:
                return endpoint.cancel(job)
            case "GET", ["health"]:
                return endpoint.health()
        raise RefusalError(404, "no such route")

    def _for_rest(self, method, path, body, query):
        endpoints = {key: each.settings | {"id": key} for key, each in self.endpoints.items()}
        match method, path:
            case "GET", ["catalog", "gpus"]:
                return {"gpus": [gpu | self._stock_of(gpu, query) for gpu in self.catalog.values()]}
            case "GET", ["catalog", "gpus", gpu]:
                return _found(self.catalog, gpu)
            case "GET", ["network-volumes", volume]:
                return {"id": volume, "dataCenter": _found(self.volumes, volume)}
            case "GET", ["pods"]:
                start, pods = int(query.get("cursor", ["0"])[0]), [pod.shown() for pod in self.pods_left]
                more = {"nextCursor": str(start + _PAGE), "hasNextPage": start + _PAGE < len(pods)}
                return {"pods": pods[start : start + _PAGE], "pagination": more}
            case "POST", ["pods"]:
                return self.add_pod(body).shown()
            case _, ["pods", pod, *rest]:
                return self._for_pod(method, pod, rest, body)
            case "GET", ["serverless"]:
                return {"endpoints": list(endpoints.values())}
            case "POST", ["serverless"]:
                bodies.NewEndpoint.model_validate(body)
                made = self.add_endpoint(f"ep{next(self._ids)}", **body)
                return made.settings | {"id": made.id}
            case "GET", ["serverless", endpoint]:
                return _found(endpoints, endpoint)
            case "PATCH", ["serverless", endpoint]:
                settings = _found(self.endpoints, endpoint).settings
                settings.update(bodies.changed_endpoint(settings, body))
                return settings | {"id": endpoint}
        raise RefusalError(404, "no such route")

    def _stock_of(self, gpu, query):
        filters = query.keys() & {"product", "cloud", "count", "minCudaVersion"}
        if not (filters or "include" in query):
            return {}
        if query.get("include") != ["AVAILABILITY"] or "product" not in query:
            raise RefusalError(400, "product and include=AVAILABILITY require each other")
        (cloud,) = query.get("cloud", ["SECURE"])
        if cloud not in ("SECURE", "COMMUNITY"):
            raise RefusalError(422, "unknown cloud")
        if gpu["id"] in self.sold_out or not gpu[cloud.lower()]:
            return {"availability": "NONE"}
        centers = self.only_in.get(gpu["id"], ["EU-RO-1", "US-KS-2"])
        return {"availability": "HIGH", "dataCenters": [{"id": name, "availability": "HIGH"} for name in centers]}

    def _for_pod(self, method, pod_id, path, body):
        pod = _found({pod.id: pod for pod in self.pods_left}, pod_id)
        match method, path:
            case "GET", []:
                return pod.shown()
            case "GET", ["logs"]:
                return pod
            case "DELETE", []:
                return pod.end("TERMINATED")
            case "POST", ["action"] if bodies.Action.model_validate(body).action == "stop" and pod.status == "RUNNING":
                pod.end("EXITED")
                return pod.shown()
            case "POST", ["action"] if body["action"] == "start" and pod.status == "EXITED":
                pod.start_again()
                return pod.shown()
        raise RefusalError(409, "not in this state")

    def _tick(self):
        while not self.closed.wait(0.05):
            with self.lock:
                for each in () if self.closed.is_set() else (*self.endpoints.values(), *self.pods.values()):
                    each.tick()
                self.webhooks.tick()


def _found(things, key):
    if key not in things:
        raise RefusalError(404, "not found")
    return things[key]


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        url, data = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, key = unquote(url.path).strip("/").split("/"), self.headers.get("Authorization", "")
        if (fault := self.server.fault_for(f"{self.command} {url.path}")) == LOSE_REQUEST:
            raise ConnectionError
        if pause := self.server.rate_limits.pause_for(path):
            return self._reply(429, {"title": "Too Many Requests", "status": 429}, retry_after=pause)
        try:
            if isinstance(fault, int):
                raise RefusalError(fault, "try again")
            if len(data) > _LARGEST_BODY:
                raise RefusalError(400, "exceeded max body size of 10MiB")
            body = json.loads(data, parse_constant=int) if data else None  # which refuses NaN
            with self.server.lock:
                reply = self.server.answer(self.command, path, key.removeprefix("Bearer "), body, parse_qs(url.query))
        except RefusalError as refusal:
            return self._reply(refusal.status, {"title": "Error", "status": refusal.status, "detail": refusal.detail})
        except ValidationError as error:
            problems = [f"{problem['loc']}: {problem['msg']}" for problem in error.errors()]
            return self._reply(422, {"title": "Unprocessable", "status": 422, "detail": "schema", "errors": problems})
        if fault == LOSE_REPLY:
            raise ConnectionError
        if isinstance(reply, Pod):
            return self._stream(reply)
        if reply is None and path[0] == "workers":
            time.sleep(0.2)
        return self._reply(204 if reply is None else 201 if url.path == "/v2/pods" and body else 200, reply)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def _stream(self, pod):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        since, sent, end = self.headers.get("Last-Event-ID", ""), 0, time.monotonic() + 5
        while pod.status == "RUNNING" and pod.machine and time.monotonic() < end and not self.server.closed.is_set():
            for at, line in pod.machine.lines[sent:]:
                event, sent = json.dumps({"source": "container", "line": line, "ts": at}), sent + 1
                self.wfile.write(f"id: {at}\ndata: {event}\n\n".encode() if at >= since else b"")
            time.sleep(0.05)

    def _reply(self, status, body, retry_after=1):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(data))
        if status == 429:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass
