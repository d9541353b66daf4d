"""On a rented pod, which is watched from outside in case it fails to remove itself."""

import contextlib
import math
import subprocess
import sys
import threading
import time

from lorapod.client.drivers.base import Driver, Ended, Running
from lorapod.client.drivers.pod_create import rent
from lorapod.client.job_records import JobRun
from lorapod.client.pod_options import parse_options
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.results import failure
from lorapod.core.units import duration
from lorapod.formats import records
from lorapod.formats.pod_order import VARIABLE, PodOrder, PodOutcome, PodRequest, read_progress
from lorapod.formats.records import Attempt
from lorapod.runpod_api.rest import Pod

_GRACE_SECONDS = 300  # for a pod to end by itself, once it should have
_LEAST_SECONDS = 120  # of a new pod's time or money, below which it would never train


def order_of(pod: Pod) -> PodOrder | None:
    """None for a pod that is not ours."""
    with contextlib.suppress(JobError):
        order = records.parse(PodOrder, VARIABLE, {VARIABLE: pod.env[VARIABLE].encode()} if VARIABLE in pod.env else {})
        return order if order and order.pod_name == pod.name else None
    return None


class PodDriver(Driver):
    def start(self, run: JobRun) -> None:
        record, requests = self.record, self.entry.requests()
        options = parse_options(requests.runpod)
        inside = sum(each.charged_seconds * (each.usd_per_hour or 0) / 3600 for each in self._pods_attempts())
        run.order = PodOrder(
            name=record.name,
            model=record.model,
            run=run.token,
            store=record.store.url,
            created=time.time(),
            ends=options.limit_seconds and record.began + options.limit_seconds,
            idle_seconds=60 * options.idle_minutes,
            usd_outside=max(0, self._usd() - inside),
            start_command=options.start_command,
            keeps_disk=bool(options.volume_gb),
        )
        self.store().put({run.order.request_key: PodRequest(input=requests.sent).dump()})
        run.sent, run.start_timeout = time.time(), 60 * options.start_timeout_minutes
        self.entry.write(record)
        self._start_guard()
        rent(self.services, options, requests.sent, run)

    def look(self, run: JobRun) -> Running | Ended:
        if run.order is None:  # its client was killed before it had asked for one
            return Ended(cause="No pod was asked for.")
        if self.record.runs[1:]:
            self.remove_strays(self.services.rest.pods())
        pod, progress = self._pod(run), None
        if pod is None and run.id:
            run.removed = run.removed or run.heard or max(run.sent, self.record.looked)
        if pod and not pod.has_ended:
            run.removed = run.in_doubt_since = None
            run.usd_per_hour, run.ssh_command = pod.cost or run.usd_per_hour, pod.ssh_command
            self.record.gpu_use, progress = pod.gpu_use, self._read_log(run, self.services.poll_seconds)
        try:
            files = self.store().read(run.order.outcome_key, run.order.stop_key)
            attempts = self.own_attempts(run, run.token)
        except JobError:
            if pod and (not run.order.keeps_disk if pod.has_ended else self._overdue(run)):
                self._remove(run)
            if self.record.stop_asked and run.removed:
                return Ended(stop_reason="terminated")
            raise
        if run.order.stop_key in files and not (self.record.stop_asked or run.told_to_stop):  # by another computer
            self.record.stop_asked, run.told_to_stop = time.time(), True
        if attempts:
            run.heard = max(run.heard or 0, attempts[-1].updated)
            progress = progress or (attempts[-1].progress if not run.log_cursor else None)
        if outcome := records.parse(PodOutcome, run.order.outcome_key, files):
            return self._ended(run, pod, outcome, attempts)
        if pod is None or pod.has_ended:
            return self._gone(run, pod, attempts)
        if over := self._overdue(run):
            self._remove(run)
            return over
        if run.heard:
            return Running("running", progress=progress)
        return Running(
            "starting", f"The pod is {'fetching its image' if pod.status == 'RUNNING' else pod.status.lower()}."
        )

    def stop(self, run: JobRun, *, force: bool) -> bool:
        try:
            if run.order:  # also tells other computers not to replace the pod
                self.store().put({run.order.stop_key: b"stop\n"})
        except JobError:
            if not force:
                raise
        if force and self._pod(run):
            self._remove(run)
        return True

    def is_at_limit(self) -> str | None:
        record = self.record
        if not record.digest:  # found in RunPod's list, and without its request
            return "terminated"
        last = next((run for run in reversed(record.runs) if run.order and run.sent >= record.began), None)
        rate = max((run.usd_per_hour for run in record.runs), default=0)
        if self._usd() + rate * _LEAST_SECONDS / 3600 > (record.max_cost_usd or math.inf):
            return "cost_cap"
        return "deadline" if last and last.order and last.order.seconds_left(time.time()) < _LEAST_SECONDS else None

    def remove_strays(self, pods: list[Pod]) -> None:
        """Those of this job's runs that are over, such as one that RunPod made long after it was asked."""
        over = {run.token for run in self.record.runs if run.ended and not run.kept}
        for pod in pods:
            if (order := order_of(pod)) and order.run in over:
                self.services.rest.delete_pod(pod.id)

    def _pod(self, run: JobRun) -> Pod | None:
        if run.id:
            return self.services.rest.pod(run.id)
        named = (pod for pod in self.services.rest.pods() if (order := order_of(pod)) and order.run == run.token)
        if pod := next(named, None):
            run.id, run.gpu = pod.id, pod.gpu.id
        return pod

    def _ended(self, run: JobRun, pod: Pod | None, outcome: PodOutcome, attempts: list[Attempt]) -> Ended:
        if pod:
            self._remove(run)
        run.ended = time.time() if pod and not pod.has_ended else min(time.time(), max(outcome.ended, run.sent))
        reason = outcome.reason if outcome.reason in ("deadline", "cost_cap") else None
        return Ended(outcome.result or self.stored_result(attempts), reason, "The pod's job ended without a result.")

    def _gone(self, run: JobRun, pod: Pod | None, attempts: list[Attempt]) -> Running | Ended:
        assert run.order is not None
        if run.id is None:
            if time.time() - run.sent < self.services.settle_seconds:
                return Running("starting", "RunPod's answer was lost: finding out whether it has made the pod.")
            run.told_to_stop = self.stop(run, force=False)  # should it come after all
            return Ended(cause="RunPod did not answer, and has made no pod.")
        if pod is None and not self.record.stop_asked:  # a new pod may not show at once
            run.in_doubt_since = run.in_doubt_since or time.time()
            if time.time() - run.in_doubt_since < self.services.settle_seconds / 4:
                return Running(self.record.state, f"RunPod does not show pod {run.id}.")
            run.told_to_stop = self.stop(run, force=False)
        run.ended = run.heard or (time.time() if self.record.looked < run.sent else self.record.looked)
        result = self.stored_result(attempts)
        has_all = bool(result and result["status"] == "success")
        if pod and pod.status == "EXITED" and run.order.keeps_disk and run.heard and not has_all:
            run.kept = True
            kept = (
                f"Pod {run.id} has stopped, and its volume may hold a LoRA that the store lacks, in /workspace/output"
            )
            return Ended(failure(JobError("store", f"{kept}. The volume is billed until `lorapod cancel` removes it.")))
        if pod:
            self._remove(run)
        return Ended(result, cause=f"Pod {run.id} {'has failed' if pod else 'is gone'}.{self._last_words()}")

    def _overdue(self, run: JobRun) -> Ended | None:
        assert run.order is not None
        now, record, grace = time.time(), self.record, _GRACE_SECONDS if run.heard else 0
        if record.stop_asked and now - record.stop_asked >= grace:
            return Ended(stop_reason="terminated")
        if self._seconds_over(run) > grace:
            return Ended(stop_reason="deadline" if run.order.seconds_left(now) < 0 else "cost_cap")
        if run.heard:
            is_silent = now - run.heard > run.order.idle_seconds + _GRACE_SECONDS
            return Ended(cause=f"Pod {run.id} fell silent.") if is_silent else None
        if now - run.sent < run.start_timeout:
            return None
        late = f"Pod {run.id} had not started after {duration(run.start_timeout)}, and was removed"
        fix = "check the image, and runpod.registry if it is private, or raise runpod.start_timeout_minutes"
        return Ended(failure(JobError("runpod", f"{late}: {fix}.{self._last_words()}")))

    def _seconds_over(self, run: JobRun) -> float:
        """Past the time limit or the cap."""
        assert run.order is not None
        excess = self._usd() - (self.record.max_cost_usd or math.inf)
        return max(-run.order.seconds_left(time.time()), 3600 * excess / (run.usd_per_hour or 1))

    def _usd(self) -> float:
        return sum(run.pod_usd(time.time()) for run in self.record.runs)

    def _pods_attempts(self) -> list[Attempt]:
        tokens = {run.token for run in self.record.runs}
        return [each for each in self.store().attempts() if each.job_id in tokens]

    def _remove(self, run: JobRun) -> None:
        assert run.id is not None
        self._read_log(run, min(1, self.services.poll_seconds))  # it goes with the pod
        self.services.rest.delete_pod(run.id)
        run.removed = time.time()

    def _read_log(self, run: JobRun, seconds: float) -> dict[str, object] | None:
        """Into the job's log file. Returns the newest progress in it."""
        progress, redactor, (since, seen) = None, Redactor(), run.log_cursor or ("", 0)
        with self.entry.log_file.open("a", encoding="utf-8") as file:
            for at, line in self.services.rest.pod_log(run.id or "", since or None, seconds):
                if at == since and (seen := seen - 1) >= 0:
                    continue
                last, count = run.log_cursor or ("", 0)
                run.log_cursor = (at, count + 1 if at == last else 1)
                if (found := read_progress(line)) is None:
                    file.write(redactor.text(line) + "\n")
                else:
                    progress, run.heard = found or progress, time.time()
        return progress

    def _last_words(self) -> str:
        with contextlib.suppress(OSError, IndexError):
            return f" Its last output: {self.entry.log_file.read_text(encoding='utf-8').splitlines()[-1][:300]}"
        return ""

    def _start_guard(self) -> None:
        command = [sys.executable, "-P", "-m", "lorapod.client.pod_guard", str(self.entry.folder)]
        quiet = subprocess.DEVNULL
        guard = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
        threading.Thread(target=guard.wait, daemon=True).start()
