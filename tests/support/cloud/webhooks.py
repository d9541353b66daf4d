"""The calls of a job's webhook. Their body is the one that a user reports in runpod-python's issue 409."""

import http.client
import json
import threading
import time
from urllib.parse import urlsplit

_TRIES = 3
_TIMEOUT_SECONDS = 10
_OPEN = ("IN_QUEUE", "IN_PROGRESS")


class Webhooks:
    """Each ended job's webhook is called until it answers 200, three times at most."""

    def __init__(self, cloud):
        self.retry_seconds = 10
        self.calls = []  # the job's id and the reply's status, which is None if there was no reply
        self._cloud = cloud
        self._ended_ids = set()

    def tick(self):
        for endpoint in self._cloud.endpoints.values():
            for job in endpoint.jobs.values():
                if job["body"].get("webhook") and job["status"] not in _OPEN and job["id"] not in self._ended_ids:
                    self._ended_ids.add(job["id"])
                    threading.Thread(target=self._deliver, args=[_body_of(job)], daemon=True).start()

    def _deliver(self, body):
        for _ in range(_TRIES):
            status = _post(body)
            self.calls.append((body["id"], status))
            if status == 200 or self._cloud.closed.wait(self.retry_seconds):
                return


def _body_of(job):
    body = {key: job[key] for key in ("id", "status", "output", "error") if job.get(key) is not None}
    if "started" in job:
        body["executionTime"] = round(1000 * (time.time() - job["started"]))
    return body | {"input": job["body"]["input"], "webhook": job["body"]["webhook"]}


def _post(body):
    url = urlsplit(body["webhook"])
    if (url.scheme, url.hostname) != ("http", "127.0.0.1"):  # A test reaches only the servers that it has started.
        return None
    connection = http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    try:
        target = url._replace(scheme="", netloc="").geturl() or "/"
        connection.request("POST", target, json.dumps(body), {"Content-Type": "application/json"})
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
