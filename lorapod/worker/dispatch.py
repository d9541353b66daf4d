"""One SDK job: check the request, run its action, and answer with JSON whatever happens."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from lorapod.config.request import Action, Request, parse_request
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.redact import Redactor
from lorapod.core.results import Result, failure, publishable
from lorapod.core.settings import LOCAL_JOB_ID, Settings
from lorapod.process.standby import Standby
from lorapod.worker.context import Context
from lorapod.worker.deadline import Deadline
from lorapod.worker.progress import Report, progress_updates
from lorapod.worker.signals import stop_on_signals
from lorapod.worker.vram import VramLedger

log = logging.getLogger(__name__)
Actions = Mapping[Action, Callable[[Request, Context], Awaitable[Result]]]
_STARTS_A_PROCESS = ("train", "prefetch", "inspect", "plan")


class Worker:
    """Holds the little that outlives a job: whose turn it is, whether the VRAM came back, and the next trainer."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._turn = asyncio.Lock()  # the SDK's API server takes requests side by side
        self._vram, self._standby = VramLedger(), Standby()

    def warm_up(self) -> None:
        with contextlib.suppress(JobError, OSError):  # the first job will report a bad setting
            self._standby.rest(Settings.from_env())

    async def handle(self, job: Mapping[str, Any], on_progress: Report | None = None) -> Result:
        """Progress goes to `on_progress`, or else to the queue that the job came from."""
        s3 = job.get("s3Config")
        redactor = Redactor([s3.get("accessId"), s3.get("accessSecret")] if isinstance(s3, dict) else [])
        try:
            result = {"status": "success"} | await self._run(job, redactor, on_progress)
        except Exception as error:
            if not isinstance(error, JobError) or error.__cause__:
                log.exception("The job failed")
            result = failure(as_job_error(error))
            log.error("%s", redactor.text(result["error"]))
        if self._vram.leaked:
            result["refresh_worker"] = True  # the SDK's word for "replace this worker"
        return publishable(result, redactor)

    async def _run(self, job: Mapping[str, Any], redactor: Redactor, on_progress: Report | None) -> Result:
        settings = Settings.from_env()
        request = parse_request(job.get("input"), settings.forced_params)
        stop = asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            if request.action in _STARTS_A_PROCESS:
                await stack.enter_async_context(self._turn)
                stack.callback(self.warm_up)
                stack.enter_context(stop_on_signals(stop))
            deadline = Deadline()
            report = on_progress or await stack.enter_async_context(progress_updates(job, deadline.has_passed))
            context = Context(
                settings=settings,
                job_id=str(job.get("id", LOCAL_JOB_ID)),
                s3_config=job.get("s3Config"),
                redactor=redactor,
                on_progress=lambda progress: report(publishable(progress, redactor)),
                stop=stop,
                deadline=deadline,
                vram=self._vram,
                standby=self._standby,
            )
            return await self._actions[request.action](request, context)
