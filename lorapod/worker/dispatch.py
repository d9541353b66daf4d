"""The handling of one SDK job: parse the request, run its action, and answer with JSON whatever happens."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from lorapod.config.generate_request import is_about_generating, parse_generate_request
from lorapod.config.metadata import metadata_of
from lorapod.config.request import Action, parse_request
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.redact import Redactor
from lorapod.core.results import Result, error_result, sanitise_result, with_metadata
from lorapod.core.settings import LOCAL_JOB_ID, Settings
from lorapod.formats.contract.actions import ReplyPart, check_reply
from lorapod.formats.request_digest import request_digest
from lorapod.process.installation import TrainerInstallation
from lorapod.process.standby import Standby
from lorapod.run_state import scratch
from lorapod.worker.context import Context
from lorapod.worker.deadline import Deadline
from lorapod.worker.progress_updates import ProgressCallback, progress_updates
from lorapod.worker.signals import stop_on_signals
from lorapod.worker.vram import VramGuard
from lorapod.worker.warm import WarmState

log = logging.getLogger(__name__)
Actions = Mapping[Action, Callable[[Any, Context], Awaitable[Result]]]  # each takes its own kind of request
_ACTIONS_WITH_CHILD_PROCESSES = ("train", "generate", "caption", "prefetch", "inspect", "plan")


class Worker:
    """The state that outlives a job: the job lock, leaked VRAM, the install, the standby trainer and a loaded model."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._job_lock = asyncio.Lock()  # the SDK's API server handles requests concurrently
        self._vram = VramGuard()
        self._standby = Standby()
        self._installation = TrainerInstallation()
        self._warm = WarmState(self._standby, self._vram)

    def warm_up(self) -> None:
        """Start the trainer's install on an endpoint, and the next job's trainer if the settings ask for one."""
        with contextlib.suppress(JobError, OSError):  # the first job will report a bad setting
            settings = Settings.from_env()
            is_in_use = self._warm.generator.loaded is not None  # and so it is installed
            if settings.uses_builtin_trainer and (settings.serverless or settings.standby) and not is_in_use:
                self._installation.start(settings)
            self._standby.prepare_for_next_job(settings)

    def close(self) -> None:
        """Kill the processes that wait for the next job, before the worker exits."""
        self._warm.generator.close()
        self._standby.close()

    async def handle(self, job: Mapping[str, Any], on_progress: ProgressCallback | None = None) -> Result:
        """Run a job, and return its result or its failure.

        Progress goes to `on_progress`, or else to the queue that the job came from.
        """
        redactor = _redactor_for(job)
        try:
            result = {"status": "success"} | await self._run_action(job, redactor, on_progress)
        except Exception as error:
            if not isinstance(error, JobError) or error.__cause__:
                log.exception("The job failed")
            result = error_result(as_job_error(error))
            log.error("%s", redactor.text(result["error"]))
        if self._vram.leaked:
            result["refresh_worker"] = True  # the SDK's word for "replace this worker"
        return _as_reply(job, "failure" if result["status"] == "error" else "result", result, redactor)

    async def _run_action(
        self, job: Mapping[str, Any], redactor: Redactor, on_progress: ProgressCallback | None
    ) -> Result:
        settings = Settings.from_env()
        parse = parse_generate_request if is_about_generating(job.get("input")) else parse_request
        request = parse(job.get("input"), settings.forced_params)
        stop = asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            if request.action in _ACTIONS_WITH_CHILD_PROCESSES:
                await stack.enter_async_context(self._job_lock)
                stack.callback(self.warm_up)
                if settings.forgets_jobs:
                    stack.push_async_callback(self._forget_jobs, settings)
                stack.enter_context(stop_on_signals(stop))
            elif request.action == "cleanup" and not self._job_lock.locked():  # a running request keeps what it uses
                async with self._job_lock:
                    await self._warm.release()
            elif request.action == "delete" and not self._job_lock.locked():
                self._warm.forget_loras()
            deadline = Deadline()
            report = on_progress
            if report is None:
                report = await stack.enter_async_context(progress_updates(job, deadline.has_passed))
            context = Context(
                settings=settings,
                job_id=str(job.get("id", LOCAL_JOB_ID)),
                request_digest=request_digest(job.get("input")),
                metadata=metadata_of(job.get("input"), redactor),
                s3_config=job.get("s3Config"),
                redactor=redactor,
                on_progress=lambda progress: report(_as_reply(job, "progress", progress, redactor)),
                stop=stop,
                deadline=deadline,
                vram=self._vram,
                standby=self._standby,
                installation=self._installation,
                warm=self._warm,
            )
            return await self._actions[request.action](request, context)

    async def _forget_jobs(self, settings: Settings) -> None:
        """Remove what the request has left on this machine, however it has ended. A failure costs it no result."""
        self._warm.forget_loras()
        try:
            await asyncio.to_thread(scratch.forget_job, settings)
        except OSError as error:
            log.warning("The job's files could not be removed from this worker (%s)", error.strerror)


def _as_reply(job: Mapping[str, Any], part: ReplyPart, content: Result, redactor: Redactor) -> Result:
    """Make progress, a result or a failure ready to be sent, with the request's metadata."""
    request = job.get("input")
    reply = with_metadata(sanitise_result(content, redactor), metadata_of(request, redactor))
    check_reply(request, part, reply)
    return reply


def _redactor_for(job: Mapping[str, Any]) -> Redactor:
    """Return a redactor that also hides the keys in the job's own s3Config."""
    s3_config = job.get("s3Config")
    if not isinstance(s3_config, dict):
        return Redactor([])
    return Redactor([s3_config.get("accessId"), s3_config.get("accessSecret")])
