"""A job's messages on Discord: a status message that all of its attempts keep editing, and a final message."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from lorapod.core import consent
from lorapod.core.cancellation import run_until_stopped
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.units import format_duration, format_usd
from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.worker.context import Context
from lorapod.worker.discord import Webhook, escaped
from lorapod.worker.storage.lease import JobLease

log = logging.getLogger(__name__)
EDIT_SECONDS = 15.0  # a webhook takes about 30 calls a minute, from all jobs together
FINAL_MESSAGE_SECONDS = 6.0  # at most, because the GPU is billed meanwhile
_POLL_SECONDS = 0.02  # between checks whether the status message may be opened
_STOP_PHRASES = {"deadline": "at its deadline", "cost_cap": "at its spending cap", "terminated": "on request"}
_PHASE_PHRASES = {  # the names of the other phases are clear as they are
    "store": "opening the store",
    "dataset": "checking the dataset",
    "weights": "fetching the weights",
    "restoring": "looking for a checkpoint",
    "encoding": "encoding the dataset",
    "loading": "loading the model",
    "previews": "generating previews",
}
_FINISHED_REASONS = ("completed", "early_stop")


class Notifications:
    """The Discord messages of one attempt. It does nothing unless they were asked for, and never raises."""

    def __init__(self, name: str, model: str, context: Context, requested: bool | None = None) -> None:
        url = consent.DISCORD.key_if_asked_for(requested)
        thread_name = context.redactor.text(f"{name} ({model})")
        self._webhook = Webhook(url, thread_name, self._note_refusal) if url else None
        self._refusals: list[str] = []
        self._warn: Callable[[str], None] = log.warning  # until the job has a list of warnings
        self._context = context
        self._title = f"**{self._sanitise(name)}** ({self._sanitise(model)})"
        self._lease: JobLease | None = None  # a job can fail before it has one
        self._opening: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def following(self, lease: JobLease, warn: Callable[[str], None]) -> AsyncIterator[None]:
        """Keep the status message up to date inside the block, from the progress in the attempt's record.

        `warn` gets Discord's refusals as they come, so that the stored result has them too.
        """
        if self._webhook is None:
            yield
            return
        self._lease = lease
        self._warn = warn
        editing = asyncio.create_task(self._keep_status_current(self._webhook, lease))
        try:
            yield
        finally:
            editing.cancel()

    async def tell_result(self, result: Result) -> None:
        """Send the final message. If Discord refuses it, add a warning to `result`."""

        async def send(webhook: Webhook) -> None:
            if result["replayed"] and not self._status_message_id():
                return
            text = _describe_result(result)
            # A job that meets a serverless worker's deadline has not ended, because its client sends it again.
            will_be_resent = result["stop_reason"] == "deadline" and self._context.deployed
            if not will_be_resent:
                await webhook.post(self._with_title(text + _location_line(result)), _last_preview(result))
            await self._edit_status(webhook, text)

        await self._send_final(send)
        unreported = [warning for warning in self._refusals if warning not in result["warnings"]]
        result["warnings"] = [*result["warnings"], *unreported]

    async def tell_failure(self, error: JobError) -> None:
        async def send(webhook: Webhook) -> None:
            text = f"failed ({error.code}): {error}"
            await webhook.post(self._with_title(text))
            first_line, _, _ = text.partition("\n")
            await self._edit_status(webhook, first_line)

        await self._send_final(send)

    async def _keep_status_current(self, webhook: Webhook, lease: JobLease) -> None:
        while not _may_show_status(lease):
            await asyncio.sleep(_POLL_SECONDS)
        shown = _describe_progress(lease.attempt.progress)
        self._opening = asyncio.create_task(self._open_status(webhook, lease, shown))
        await asyncio.shield(self._opening)  # or a job that ends now would leave a message that it cannot edit
        while lease.attempt.notice:
            await asyncio.sleep(EDIT_SECONDS)
            text = _describe_progress(lease.attempt.progress)
            if text == shown or lease.is_superseded:
                continue
            shown = text
            if not await self._edit_status(webhook, text):
                return

    async def _open_status(self, webhook: Webhook, lease: JobLease, text: str) -> None:
        """Take over an earlier attempt's status message, or else post a new one."""
        lease.attempt.notice = _earlier_message_id(lease)
        if not await self._edit_status(webhook, text):
            lease.attempt.notice = await webhook.post(self._with_title(text))
        lease.write_soon()

    def _status_message_id(self) -> str | None:
        lease = self._lease
        if lease is None:
            return None
        if lease.attempt.notice:
            return lease.attempt.notice
        return _earlier_message_id(lease) if lease.has_claimed else None

    async def _edit_status(self, webhook: Webhook, text: str) -> bool:
        """Edit the status message. Return False if there is none, or someone has deleted it."""
        message_id = self._status_message_id()
        if not message_id:
            return False
        return await webhook.edit(message_id, self._with_title(text))

    async def _send_final(self, send: Callable[[Webhook], Awaitable[None]]) -> None:
        """Call `send` once the status message is open, and give up if that takes too long."""
        webhook = self._webhook
        if webhook is None:
            return
        give_up_at = time.monotonic() + FINAL_MESSAGE_SECONDS

        def is_out_of_time() -> bool:
            return time.monotonic() > give_up_at or self._context.deadline.has_passed()

        async def send_when_open() -> None:
            if self._opening:
                await self._opening
            status_message = self._status_message_id()
            if status_message:
                webhook.continue_after(status_message)
            if not (self._lease and self._lease.is_superseded):  # a worker that has taken over sends its own
                await send(webhook)

        try:
            await run_until_stopped(is_out_of_time, send_when_open())
        except Exception as error:
            log.info("The final message could not be sent to Discord (%s)", type(error).__name__)

    def _note_refusal(self, warning: str) -> None:
        if warning not in self._refusals:
            self._refusals.append(warning)
            self._warn(warning)

    def _with_title(self, text: str) -> str:
        return f"{self._title} {self._sanitise(text)}"

    def _sanitise(self, text: str) -> str:
        return escaped(self._context.redactor.text(text))


def _may_show_status(lease: JobLease) -> bool:
    if any(other.notice for other in lease.all_other_attempts):
        return lease.has_claimed  # until then, this attempt may be another job than the one in that message
    return lease.has_begun


def _earlier_message_id(lease: JobLease) -> str | None:
    """Return an earlier attempt's status message. A finished job that is sent again with more steps gets a new one."""
    with_message = [other for other in lease.other_attempts if other.notice]
    latest = max(with_message, key=lambda other: other.rank, default=None)
    if latest is None or latest.ended in _FINISHED_REASONS:
        return None
    return latest.notice


def _describe_progress(progress: dict[str, Any]) -> str:
    phase = _PHASE_PHRASES.get(progress["phase"], progress["phase"])
    parts = [f"{phase}: step {progress['step']:,} of {progress['steps_total']:,}"]
    if progress["loss"] is not None:
        parts += [f"loss {progress['loss']:.4f}", f"{format_duration(progress['eta_seconds'])} left"]
    if progress["usd"]:
        parts.append(f"{format_usd(progress['usd'])} so far")
    return ", ".join(parts)


def _describe_result(result: Result) -> str:
    ending = "finished" if result["finished"] else f"stopped {_STOP_PHRASES[result['stop_reason']]}, and can be resumed"
    cost = result["cost"]
    parts = [f"{result['steps_done']:,} of {result['steps_total']:,} steps", format_duration(cost["total_seconds"])]
    if cost["total_usd"]:
        parts.append(format_usd(cost["total_usd"]))
    return f"{ending}: {', '.join(parts)}"


def _location_line(result: Result) -> str:
    """Return an extra line that says where the LoRAs are, or nothing if there are none."""
    if not result["loras"]:
        return ""
    return f"\n{result['store'] or result['output_path']}/{result['job_name']}"


def _last_preview(result: Result) -> Path | None:
    for sample in reversed(result["samples"]):
        if sample["prompt"] == DRIFT_PROMPT:
            continue
        path = Path(result["output_path"], result["job_name"], sample["file"])
        if path.is_file():
            return path
    return None
