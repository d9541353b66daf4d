"""The driver for runs on a rented pod.

A pod enforces its own limits and removes itself. This driver checks the same limits from outside, in case the pod
fails to do so. It then stops the pod, which needs only RunPod and loses no save. The pod is removed afterwards, if the
store shows that its volume holds nothing new.
"""

import math
from typing import Any

from lorapod.client import stock_image
from lorapod.client.drivers import pod_limits, pod_log
from lorapod.client.drivers.base import Driver, Ended, Running
from lorapod.client.drivers.pod_create import create_pod
from lorapod.client.drivers.pod_volume import plan_volume
from lorapod.client.job_records import JobRecord, JobRun
from lorapod.client.own_files import result_from_save
from lorapod.client.pod_options import RunPodOptions, parse_options
from lorapod.core.errors import JobError, Reason
from lorapod.core.results import Result, error_result
from lorapod.formats import records
from lorapod.formats.pod_order import VARIABLE, PodOrder, PodOutcome, PodRequest, RecoveredSave
from lorapod.formats.records import StoredAttempt
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Pod

_STOP_FILE_SECONDS = 15  # A store that takes longer for a stop request counts as down.
_FRESH_SECONDS = 45  # A pod prints its progress more often than this.
_UNSEEN_SECONDS = 600  # A pod may have trained for this long after its last write to the store.


def order_of(pod: Pod) -> PodOrder | None:
    """Return the order in a pod's environment, or None for a pod that lorapod did not create."""
    if VARIABLE not in pod.env:
        return None
    try:
        order = records.parse_record(PodOrder, VARIABLE, {VARIABLE: pod.env[VARIABLE].encode()})
    except JobError:
        return None
    if order and order.pod_name == pod.name:
        return order
    return None


def stray_pods(record: JobRecord, pods: list[Pod]) -> list[tuple[Pod, JobRun]]:
    """Return those of the pods that belong to the job's ended runs and are not kept, each with its run."""
    ended_runs = {run.token: run for run in record.runs if run.ended and not run.kept}
    orders = [(pod, order_of(pod)) for pod in pods] if ended_runs else []
    return [(pod, ended_runs[order.run]) for pod, order in orders if order and order.run in ended_runs]


class PodDriver(Driver):
    """A driver whose runs are pods. The request, a stop request and the outcome travel through the store."""

    def start(self, run: JobRun) -> None:
        requests = self.job_folder.read_requests()
        options = parse_options(requests.runpod)
        run.order = self._new_order(run, options, requests.sent)
        if run.order.code_sha256:
            stock_image.upload_code(self.services, self.record.store)
        self.store().put({run.order.request_key: PodRequest(input=requests.sent).dump()})
        run.sent = self.clock.now()
        run.start_timeout = 60 * options.start_timeout_minutes
        # The record and the guard come first, so that the pod is watched even if the client is killed now.
        self.job_folder.write(self.record)
        self.services.start_guard(self.job_folder.path)
        create_pod(self.services, options, requests.sent, run)

    def enforce_limits(self, run: JobRun) -> bool:
        pod = run.order and self._look_and_enforce(run, run.order)
        return bool(pod and not pod.has_ended and not run.removed)

    def poll(self, run: JobRun) -> Running | Ended:
        order = run.order
        if order is None:  # The client was killed before it requested the pod.
            return Ended(cause="lorapod was interrupted before it requested the pod.")
        pod = self._look_and_enforce(run, order)
        if len(self.record.runs) > 1:
            self.remove_stray_pods(self.services.rest.pods())

        try:
            files = self.store().read(order.outcome_key, order.stop_key, order.recovered_key)
            attempts = self.attempts_of(run, run.token)
        except JobError:
            ending = self._end_without_store(run, order, pod)
            if ending:
                return ending
            raise

        is_cancelled_elsewhere = order.stop_key in files and not (self.record.stop_asked or run.told_to_stop)
        if is_cancelled_elsewhere:
            self.record.stop_asked = self.clock.now()
            run.told_to_stop = True
        is_billing = pod is not None and not pod.has_ended and not run.removed
        self._update_from_attempts(run, attempts, is_billing=is_billing)

        outcome = records.parse_record(PodOutcome, order.outcome_key, files)
        if outcome is None and order.recovered_key in files and not is_billing:  # Only its very last write failed.
            outcome = PodOutcome(ended=order.created + self._unseen_end(run, attempts) - run.sent)
        if outcome:
            return self._end_with_outcome(run, order, pod, outcome, files, attempts)
        if pod and is_billing and (run.setup_error or pod_limits.is_unresponsive(run, order, self.clock.now())):
            self._halt(run, order, pod)
        if pod is None or pod.has_ended or run.removed:
            still_looking = self._wait_for_missing_pod(run, order, pod)
            return still_looking or self._end_without_outcome(run, order, pod, attempts)
        if run.heard:
            return Running("running")
        activity = "downloading its image" if pod.status == "RUNNING" else pod.status.lower()
        return Running("starting", f"The pod is {activity}.")

    def stop(self, run: JobRun, *, force: bool) -> bool:
        order = run.order
        if order is None:
            return True
        if force and self._find_pod(run):
            self._remove_pod(run)
        try:  # The stop file also tells other computers not to replace the pod.
            self.store().put({order.stop_key: b"stop\n"}, seconds=_STOP_FILE_SECONDS)
        except JobError:
            pod = self._find_pod(run)
            if pod and not pod.has_ended:
                self._copy_log(run, min(1, self.services.poll_seconds))  # Its last step decides whether it is kept.
                self._halt(run, order, pod)
            return bool(run.removed)
        return True

    def interrupt(self, run: JobRun) -> bool:
        progress = self.record.progress
        has_trained_to_end = (progress.get("step") or 0) >= (self.record.steps_total or math.inf)
        if run.order is None or not (run.removed or has_trained_to_end or progress.get("unstored_seconds")):
            return self.stop(run, force=True)  # Only the steps since its last stored save are lost.
        pod = self._find_pod(run)
        if pod and not pod.has_ended:
            self._halt(run, run.order, pod)
        return self.stop(run, force=False)

    def limit_reached(self) -> str | None:
        if not self.record.digest:  # Another computer started the job, so this one lacks the request for a new pod.
            return "terminated"
        return pod_limits.reason_for_no_new_pod(self.record, self.clock.now())

    def remove_stray_pods(self, pods: list[Pod]) -> None:
        """Remove the pods of this job's ended runs, such as one that RunPod created long after it was requested.

        A stopped pod is kept instead. It seemed to be gone, as it does to another account's key, and may hold a LoRA.
        """
        for pod, run in stray_pods(self.record, pods):
            if pod.id == run.id and pod.status == "EXITED" and run.order and run.order.keeps_disk:
                run.kept = self._find_pod(run) is not None  # It may have been removed since it was listed.
            else:
                self.services.rest.delete_pod(pod.id)

    def delivered_result(
        self, run: JobRun, order: PodOrder, result: Result | None, files: dict[str, bytes]
    ) -> Result | None:
        """Record the save that the pod has recovered from its volume, if any. Return the result that then stands."""
        recovered = records.parse_record(RecoveredSave, order.recovered_key, files)
        if recovered is None:
            return result
        run.recovered = recovered.save
        recovered_result = result_from_save(self.record, recovered.save)
        if result is None or recovered_result["finished"]:
            return recovered_result
        if result["status"] == "success":
            return recovered_result | {"stop_reason": result["stop_reason"]}
        return result

    def _new_order(self, run: JobRun, options: RunPodOptions, request: dict[str, Any]) -> PodOrder:
        record = self.record
        # The worker counts the cost of earlier attempts by itself. It is told what the pods cost beyond those.
        attempts = [attempt for attempt in self.store().attempts() if attempt.job_id in record.worker_job_ids]
        attempts_usd = sum(attempt.charged_seconds * (attempt.usd_per_hour or 0) / 3600 for attempt in attempts)
        now = self.clock.now()
        volume = plan_volume(options, request)
        return PodOrder(
            action=record.action,
            name=record.name,
            model=record.model,
            run=run.token,
            store=record.store.url,
            created=now,
            ends=record.began + options.limit_seconds if options.limit_seconds else None,
            idle_seconds=60 * options.idle_minutes,
            usd_outside=max(0, record.usd(now) - attempts_usd),
            usd_left=record.max_cost_usd - record.usd(now) if record.max_cost_usd else None,
            start_command=options.start_command,
            keeps_disk=bool(volume.gb) or volume.is_network,
            volume_gb=volume.gb,
            uses_network_volume=volume.is_network,
            output_path=volume.output_path,
            from_step=run.from_step,
            code_sha256=stock_image.own_code().sha256 if options.uses_stock_image else None,
        )

    def _find_pod(self, run: JobRun) -> Pod | None:
        """Look up the run's pod. If the reply with its id was lost, find it by its order and record the id."""
        if run.id:
            return self.services.rest.pod(run.id)
        for pod in self.services.rest.pods():
            order = order_of(pod)
            if order and order.run == run.token:
                run.id = pod.id
                run.gpu = pod.gpu.id
                return pod
        return None

    def _look_and_enforce(self, run: JobRun, order: PodOrder) -> Pod | None:
        """Record what RunPod shows of the pod, and end its bill if it is past a limit. The store is not used."""
        pod = self._find_pod(run)
        if pod is None or pod.has_ended:
            return pod
        run.removed = None
        run.in_doubt_since = None
        run.usd_per_hour = pod.cost or run.usd_per_hour
        run.ssh_command = pod.ssh_command
        self.record.gpu_use = pod.gpu_use
        self._copy_log(run, min(3, self.services.poll_seconds))
        if pod_limits.limit_passed(self.record, run, order, self.clock.now()):
            self._halt(run, order, pod)
        return pod

    def _update_from_attempts(self, run: JobRun, attempts: list[StoredAttempt], *, is_billing: bool) -> None:
        """Take a change in the attempt's record as a sign of life. Its time is on the pod's clock, and is not used."""
        if not attempts:
            return
        if is_billing and attempts[-1].updated != run.last_update:
            self._hear(run)
        run.last_update = attempts[-1].updated
        if not run.log_cursor:  # The pod's log is more recent, if it can be read at all.
            self.record_progress(attempts[-1].progress)

    def _hear(self, run: JobRun) -> None:
        run.heard = self.clock.now()
        run.ready = run.ready or run.heard

    def _end_without_store(self, run: JobRun, order: PodOrder, pod: Pod | None) -> Ended | None:
        """End the bill of a pod that is overdue while the store cannot be read. Return None if the run stays open."""
        now = self.clock.now()
        if pod and not (pod.has_ended or run.removed) and pod_limits.is_unresponsive(run, order, now):
            self._halt(run, order, pod)
        if run.id is None or (pod and not (pod.has_ended or run.removed)):
            return None
        pod = self._find_pod(run)
        if pod is None and not (run.removed or self.record.stop_asked):
            return None
        run.removed = run.removed or self._unseen_end(run, [])
        if pod and not order.keeps_disk:
            self._remove_pod(run)
        run.kept = bool(pod) and order.keeps_disk
        limit = pod_limits.limit_passed(self.record, run, order, run.removed)
        if limit or self.record.stop_asked:
            return limit or Ended(stop_reason="terminated")
        return _kept_failure(run) if run.kept else None

    def _end_with_outcome(
        self,
        run: JobRun,
        order: PodOrder,
        pod: Pod | None,
        outcome: PodOutcome,
        files: dict[str, bytes],
        attempts: list[StoredAttempt],
    ) -> Ended:
        """End a run whose pod has stored its outcome, and so has nothing left to lose."""
        if pod is None or pod.has_ended:
            ended = max(run.sent + outcome.ended - order.created, run.heard or run.sent)
            run.removed = run.removed or min(self.clock.now(), ended)
        if pod:
            self._remove_pod(run)
        run.kept = False
        stop_reason = outcome.reason if outcome.reason in ("deadline", "cost_cap") else None
        result = self.delivered_result(run, order, outcome.result or self.stored_result(attempts), files)
        return Ended(result, stop_reason, cause="The pod's job ended without a result.")

    def _wait_for_missing_pod(self, run: JobRun, order: PodOrder, pod: Pod | None) -> Running | None:
        """Give RunPod time to show a pod, since a new one may not be listed at once. Return None to stop waiting."""
        now = self.clock.now()
        if run.id is None:
            may_still_be_created = not (self.has_lock or self.record.stop_asked)  # by the process that has the lock
            if may_still_be_created or now - run.sent < self.services.settle_seconds:
                return Running("starting", "RunPod's reply was lost. Checking whether the pod was created.")
        elif pod is None and not (self.record.stop_asked or run.removed):
            run.in_doubt_since = run.in_doubt_since or now
            if now - run.in_doubt_since < self.services.settle_seconds / 4:
                return Running(self.record.state, f"RunPod does not show pod {run.id}.")
        else:
            return None
        self.store().put({order.stop_key: b"stop\n"})  # If the pod appears after all, it ends by itself.
        run.told_to_stop = True
        return None

    def _end_without_outcome(
        self, run: JobRun, order: PodOrder, pod: Pod | None, attempts: list[StoredAttempt]
    ) -> Ended:
        """End a run whose pod was never created, or has stopped or vanished before it stored its outcome."""
        if run.id is None:
            return Ended(cause="RunPod did not reply, and has not created a pod.")
        if not attempts and pod and order.keeps_disk:
            self.store().require_visible()
        was_halted = bool(run.removed)
        result = self.stored_result(attempts)
        ended = run.removed or self._unseen_end(run, attempts)
        run.removed = ended
        pod = pod and self._find_pod(run)
        has_stopped_itself = pod is not None and pod.status == "EXITED" and not was_halted
        run.kept = pod is not None and self._may_hold_lora(run, order, pod, attempts, result)
        if pod and (has_stopped_itself or run.setup_error) and order.keeps_disk and attempts:
            run.kept = True  # Only the pod knows what its volume holds. Its last lines of progress may be unread.
        if pod and not run.kept:
            self._remove_pod(run)

        last_output = pod_log.last_output(self.job_folder.log_file)
        has_started = bool(run.heard or attempts)
        if run.setup_error and not (result or self.record.stop_asked):
            return pod_limits.setup_failure(self.record, run, last_output)
        if was_halted and not (has_started or self.record.stop_asked):
            return pod_limits.start_failure(run, order, ended, last_output)
        limit = pod_limits.limit_passed(self.record, run, order, ended)
        if limit:
            return Ended(result, limit.stop_reason)
        if was_halted:
            return Ended(result, cause=f"Pod {run.id} stopped responding.")
        if has_stopped_itself and run.kept and not (result and result.get("finished")):
            return _kept_failure(run)
        may_have_run = bool(attempts or (order.action == "generate" and (result or self.record.progress.get("id"))))
        if order.code_sha256 and not may_have_run and (pod is None or has_stopped_itself):  # Its log went unread.
            return pod_limits.setup_failure(self.record, run, last_output)
        cause = f"Pod {run.id} has failed." if pod else f"Pod {run.id} no longer exists."
        if not has_started:
            cause += f" It never started. {pod_limits.image_advice(order)}"
        return Ended(result, cause=cause + last_output)

    def _unseen_end(self, run: JobRun, attempts: list[StoredAttempt]) -> float:
        """Estimate when a pod's bill ended while nothing watched it. For the cap, it errs on the late side."""
        ready = min(run.ready or self.clock.now(), run.sent + run.start_timeout)
        last_write = ready + sum(attempt.charged_seconds for attempt in attempts)
        latest = max(last_write, run.heard or 0) + _UNSEEN_SECONDS
        return min(latest, run.in_doubt_since or self.clock.now())

    def _may_hold_lora(
        self, run: JobRun, order: PodOrder, pod: Pod, attempts: list[StoredAttempt], result: Result | None
    ) -> bool:
        """Tell whether the volume of a pod that no longer runs may have a save that the store lacks."""
        if not (order.keeps_disk and attempts) or pod.status == "TERMINATED":  # A job trains only after an attempt.
            return False
        if result and result.get("finished"):
            return False
        stored_step = max([run.from_step, *(attempt.save.step for attempt in attempts if attempt.save)])
        knows_last_step = bool(run.log_cursor and run.heard and (run.removed or 0) - run.heard < _FRESH_SECONDS)
        reports = [self.record.progress, attempts[-1].progress]
        return not knows_last_step or any((progress.get("step") or 0) > stored_step for progress in reports)

    def _halt(self, run: JobRun, order: PodOrder, pod: Pod) -> None:
        """End the bill for the pod's GPU. A pod that may have saved something is only stopped."""
        has_started = bool(run.heard or pod.runtime)
        if not (order.keeps_disk and has_started):
            self._remove_pod(run)
            return
        try:
            self.services.rest.stop_pod(pod.id)
        except RefusedError as error:
            if order.uses_network_volume or not run.heard:  # Removing it loses nothing.
                self._remove_pod(run)
            elif error.status not in (404, 409):  # The pod is ending or restarting, and the next poll sees which.
                raise
            return
        self._note_end_of_bill(run)

    def _remove_pod(self, run: JobRun) -> None:
        assert run.id is not None
        if not run.removed:
            self._copy_log(run, min(1, self.services.poll_seconds))  # RunPod deletes the log with the pod.
        self.services.rest.delete_pod(run.id)
        self._note_end_of_bill(run)

    def _note_end_of_bill(self, run: JobRun) -> None:
        if not run.removed:
            run.removed = self.clock.now()
            self.job_folder.note_end_of_bill(run.token, run.removed)

    def _copy_log(self, run: JobRun, listen_seconds: float) -> None:
        """Append the pod's new output to the job's log, and record its progress."""
        lines, progress = pod_log.read_new_lines(self.services.rest, run, listen_seconds)
        if self.has_lock:
            pod_log.append_lines(self.job_folder.log_file, lines)
        if progress is not None:
            self._hear(run)
            self.record_progress(progress)


def _kept_failure(run: JobRun) -> Ended:
    message = f"Pod {run.id} has stopped before its last save reached the store. The save is kept on its volume."
    return Ended(error_result(JobError("store", message, Reason.LORA_NOT_STORED)))
