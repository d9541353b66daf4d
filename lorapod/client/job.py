"""A job that has been submitted. All that it knows is in its folder, so any process may take it up."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lorapod.client.download import pull
from lorapod.client.drivers.base import Driver
from lorapod.client.drivers.endpoint import EndpointDriver
from lorapod.client.drivers.local import LocalDriver
from lorapod.client.drivers.pod import PodDriver
from lorapod.client.job_records import ENDED, JobFolder, JobRecord
from lorapod.client.job_store import JobStore
from lorapod.client.lifecycle import JobLifecycle
from lorapod.client.progress import Glimpse, glimpse
from lorapod.client.services import Services
from lorapod.client.status import Status, status_of
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.settings import absolute
from lorapod.formats.records import LOG
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Pod

_DRIVERS: dict[str, type[Driver]] = {"local": LocalDriver, "endpoint": EndpointDriver, "pod": PodDriver}
_LOCAL_POLL_SECONDS = 0.25


class Job:
    def __init__(self, services: Services, entry: JobFolder) -> None:
        self._services, self._entry, record = services, entry, entry.read()
        self.name, self._access, self._store = record.name, record.store, list[JobStore]()
        self.id = entry.folder.name  # several jobs may have one name
        self._pause = min(services.poll_seconds, _LOCAL_POLL_SECONDS if record.where == "local" else math.inf)

    @property
    def status(self) -> Status:
        """As it was last seen."""
        return status_of(self._entry.read())

    @property
    def request(self) -> dict[str, Any]:
        """As it was given to `prepare`."""
        return self._entry.requests().asked

    @property
    def folder(self) -> Path:
        """Where `fetch` puts its files."""
        return Path(self._entry.read().out, self.name)

    def refresh(self) -> Status:
        """Looks once. It removes a pod that should be gone, and never starts anything."""
        try:
            return self._step(go_on=False)
        except JobError as error:
            return status_of(self._entry.read(), str(error))

    def advance(self) -> Status:
        """`refresh`, and sends the job again if it has paused. Raises for trouble that will not pass by itself."""
        try:
            return self._step(go_on=True)
        except JobError as error:
            if isinstance(error, RefusedError) or error.code not in ("runpod", "store"):
                raise
            return status_of(self._entry.read(), str(error))

    def follow(self) -> Iterator[Status]:
        """Advances the job, and yields its status again and again, up to its end."""
        while True:
            yield (status := self.advance())
            if status.has_ended:
                return
            time.sleep(self._pause)

    def wait_until_ready(self, timeout: float = math.inf) -> Status:
        """Until a worker has the job, or it has ended. After a TimeoutError the job goes on."""
        return self._wait(lambda status: status.state == "running", timeout)

    def wait(self, timeout: float = math.inf) -> Status:
        return self._wait(lambda status: False, timeout)

    def cancel(self, *, force: bool = False) -> Status:
        """Tells it to save and stop, or with `force` ends it at once. `wait` sees that through."""
        with self._entry.editing() as record:
            for run in record.runs:
                if run.kept and run.id:
                    self._services.rest.delete_pod(run.id)
                    run.kept = False
            if record.state not in ENDED:
                record.stop_asked, record.state, record.looked = record.stop_asked or time.time(), "stopping", 0
                self._entry.write(record)
                if (current := record.open_run) and force:
                    current.told_to_stop = self._driver(record).stop(current, force=True)
        return self.advance()

    def quote_to_go_on(self, steps: int | None = None) -> dict[str, Any]:
        """`seconds` and `usd` for `resume`: the job's quote, with its training cut to the steps that are left."""
        record = self._entry.read()
        quote, total = record.quote, record.steps_total or 1
        if not quote:
            raise JobError("invalid_request", f"{self.name} was started elsewhere: resume it on that computer.")
        share = max(0, (steps or total) - status_of(record).step) / total
        seconds = sum(
            value * (share if part in ("training", "previews") else 1) for part, value in quote["parts"].items()
        )
        rate = quote["usd_per_hour"]
        return {"seconds": round(seconds, 1), "usd": rate and round(rate * seconds / 3600, 4), "usd_per_hour": rate}

    def resume(self, *, steps: int | None = None, max_cost_usd: float | None = None) -> Status:
        """Goes on from the last checkpoint of a job that has ended. One that has not is left as it is."""
        self.quote_to_go_on()
        with self._entry.editing() as record:
            if record.state not in ENDED:
                return status_of(record)
            requests = self._entry.requests()
            changes = {
                key: value for key, value in {"steps": steps, "max_cost_usd": max_cost_usd}.items() if value is not None
            }
            params = parse_request({"params": changes}, {}).params
            _require_room(record, params.steps, params.max_cost_usd)
            requests.sent["params"] |= changes
            self._entry.write(requests)
            if params.steps and record.steps_total:  # the quote is kept for all of the job's steps
                for part in ("training", "previews"):
                    record.quote["parts"][part] *= params.steps / record.steps_total
            record.steps_total, record.max_cost_usd = (
                params.steps or record.steps_total,
                params.max_cost_usd or record.max_cost_usd,
            )
            record.progress = {key: record.progress.get(key) for key in ("step", "usd", "tracking_url")}
            record.state, record.result, record.began = "paused", None, time.time()
            record.stop_asked, record.next_try = None, 0
        return self.start()

    def start(self) -> Status:
        """Of a job that has just been written down. Raises if it cannot start."""
        with self._entry.editing() as record:
            JobLifecycle(self._driver(record)).go_on(is_first=True)
        if record.state == "failed" and record.result:
            error = JobError(record.result["code"], record.result["error"])
            error.job_name = self.name
            raise error
        return status_of(record)

    def fetch(self, out: Path | str | None = None, on_file: Callable[[str], None] = lambda name: None) -> Result:
        """Brings its files to `<out>/<name>/`, and returns its result with their paths. Of a job that is running
        or has failed, that is its newest save."""
        record = self._entry.read()
        result = record.result if record.state in ("finished", "stopped") else None
        if not (result and result["loras"]):
            stored, saved = self.store().result() or {}, JobLifecycle(self._driver(record)).saved_result()
            newest = stored if stored.get("steps_done", -1) >= saved["steps_done"] else saved
            result = result if result and not newest["loras"] else newest
        if record.where == "pod":
            result = result | {"cost": (result.get("cost") or {}) | {"pod_usd": status_of(record).usd}}
        pulled = pull(self.store(), result, absolute(out or record.out) / self.name, on_file)
        with self._entry.editing() as now:
            now.is_fetched = now.state == record.state == "finished"
        return pulled

    def glimpse(self, out: Path | str | None = None) -> Glimpse:
        """Its curves so far, and its previews, which are brought to `<out>/<name>/`."""
        return glimpse(self.store(), self._entry, absolute(out) / self.name if out else self.folder)

    def log(self) -> str:
        """So far. An endpoint's reaches the store with each save."""
        if self._entry.read().where == "endpoint":
            return self.store().read(LOG).get(LOG, b"").decode(errors="replace")
        return self._entry.log_file.read_text("utf-8", "replace") if self._entry.log_file.exists() else ""

    def store(self) -> JobStore:
        if not self._store:
            self._store.append(JobStore(self._access, self.name, self._services.patience))
        return self._store[0]

    def close(self) -> None:
        """Lets go of the process that talks to its store. The job can still be used."""
        while self._store:
            self._store.pop().close()

    def remove_strays(self, pods: list[Pod]) -> None:
        if isinstance(driver := self._driver(self._entry.read()), PodDriver):
            driver.remove_strays(pods)

    def _step(self, *, go_on: bool) -> Status:
        with self._entry.editing() as record:
            if record.state not in ENDED:
                course = JobLifecycle(self._driver(record))
                if not 0 <= time.time() - record.looked < self._pause / 2:  # or someone else has just looked
                    was_paused = record.state == "paused"
                    course.look()
                    go_on = go_on and was_paused  # so that a follower sees why
                if go_on:
                    course.go_on()
        return status_of(record)

    def _wait(self, is_enough: Callable[[Status], bool], timeout: float) -> Status:
        give_up = time.monotonic() + timeout
        for status in self.follow():
            if status.has_ended or is_enough(status):
                break
            if time.monotonic() > give_up:
                raise TimeoutError(f"{self.name} is still {status.state}.")
        return status

    def _driver(self, record: JobRecord) -> Driver:
        return _DRIVERS[record.where](self._services, self._entry, record, self.store)


def _require_room(record: JobRecord, steps: int | None, cap: float | None) -> None:
    if record.state == "finished" and (steps or 0) <= (record.steps_total or 0):
        raise JobError(
            "invalid_request", f"{record.name} has finished: to train on, pass more than {record.steps_total} steps."
        )
    if (record.result or {}).get("stop_reason") == "cost_cap" and (cap or 0) <= (record.max_cost_usd or 0):
        raise JobError(
            "invalid_request", f"{record.name} has reached its cap: pass a max_cost_usd above {record.max_cost_usd:g}."
        )
