"""A job's messages on Discord: one that is edited as it goes, over all of its attempts, and a last one."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from lorapod.core.cancellation import until
from lorapod.core.errors import JobError
from lorapod.core.units import dollars, duration
from lorapod.worker.context import Context
from lorapod.worker.discord import Webhook, escaped
from lorapod.worker.train.lease import JobLease
from lorapod.worker.train.session import Attempt

log = logging.getLogger(__name__)
EDIT_SECONDS = 15.0  # a webhook takes about 30 calls a minute, from all jobs together
_LAST_SECONDS = 6.0  # the GPU is paid for meanwhile
_STOPS = {"deadline": "at its deadline", "cost_cap": "at its spending cap", "terminated": "on request"}
_FINISHED = ("completed", "early_stop")


class Notifications:
    """Does nothing without DISCORD_WEBHOOK_URL, and never raises."""

    def __init__(self, name: str, model: str, context: Context) -> None:
        url = os.environ.get("DISCORD_WEBHOOK_URL", "").strip()
        self._webhook, self._context = Webhook(url) if url else None, context
        self._title = f"**{self._shown(name)}** ({self._shown(model)})"
        self._ledger: JobLease | None = None
        self._opening: asyncio.Task[None] | None = None

    def follow(self, attempt: Attempt) -> None:
        if self._webhook:
            self._ledger = attempt.ledger
            attempt.stack.callback(asyncio.create_task(self._keep_editing(self._webhook, attempt.ledger)).cancel)

    async def tell_result(self, result: dict[str, Any]) -> None:
        async def tell(webhook: Webhook) -> None:
            if result["replayed"] and not self._message():
                return
            # A client sends a job again that has met a worker's deadline.
            if not (result["stop_reason"] == "deadline" and self._context.deployed):
                where = f"\n{result['store'] or result['output_path']}/{result['job_name']}" if result["loras"] else ""
                await webhook.post(self._line(_outcome(result) + where), _last_preview(result))
            await self._edit(webhook, _outcome(result))

        await self._end(tell)

    async def tell_failure(self, error: JobError) -> None:
        async def tell(webhook: Webhook) -> None:
            await webhook.post(self._line(text := f"failed ({error.code}): {error}"))
            await self._edit(webhook, text.partition("\n")[0])

        await self._end(tell)

    async def _keep_editing(self, webhook: Webhook, ledger: JobLease) -> None:
        # Until its claim, an attempt has not shown that it is the job which an earlier message is about.
        while not (ledger.own.claim if _earlier_message(ledger) else ledger.begun):
            await asyncio.sleep(0.1)
        shown = _state(ledger.own.progress)
        self._opening = asyncio.create_task(self._open(webhook, ledger, shown))
        await asyncio.shield(self._opening)  # or a job that ends now would leave a message that it cannot edit
        while ledger.own.notice:
            await asyncio.sleep(EDIT_SECONDS)
            state = _state(ledger.own.progress)
            if state != shown and not (ledger.superseded or await self._edit(webhook, shown := state)):
                return

    async def _open(self, webhook: Webhook, ledger: JobLease, text: str) -> None:
        ledger.own.notice = _earlier_message(ledger)
        if not await self._edit(webhook, text):
            ledger.own.notice = await webhook.post(self._line(text))
        ledger.note_change()

    def _message(self) -> str | None:
        if not (ledger := self._ledger):
            return None
        return ledger.own.notice or (_earlier_message(ledger) if ledger.own.claim else None)

    async def _edit(self, webhook: Webhook, text: str) -> bool:
        """False if there is no message."""
        return await webhook.edit(message, self._line(text)) if (message := self._message()) else False

    async def _end(self, tell: Callable[[Webhook], Awaitable[None]]) -> None:
        async def send(webhook: Webhook) -> None:
            if self._opening:
                await self._opening
            if not (self._ledger and self._ledger.superseded):  # then the news is the other worker's to tell
                await tell(webhook)

        if self._webhook:
            end, deadline = time.monotonic() + _LAST_SECONDS, self._context.deadline
            try:
                await until(lambda: time.monotonic() > end or deadline.has_passed(), send(self._webhook))
            except Exception as error:
                log.info("The last message for Discord was given up (%s)", type(error).__name__)

    def _line(self, text: str) -> str:
        return f"{self._title} {self._shown(text)}"

    def _shown(self, text: str) -> str:
        return escaped(self._context.redactor.text(text))


def _earlier_message(ledger: JobLease) -> str | None:
    """A job that had finished, and is sent again with more steps, gets a new one."""
    latest = max((other for other in ledger.others if other.notice), key=lambda other: other.updated, default=None)
    return latest.notice if latest and latest.ended not in _FINISHED else None


def _outcome(result: dict[str, Any]) -> str:
    steps, cost = f"{result['steps_done']:,} of {result['steps_total']:,} steps", result["cost"]
    spent = duration(cost["total_seconds"]) + (f", {dollars(cost['total_usd'])}" if cost["total_usd"] else "")
    how = "finished" if result["finished"] else f"stopped {_STOPS[result['stop_reason']]}, and can go on"
    return f"{how}: {steps}, {spent}"


def _last_preview(result: dict[str, Any]) -> Path | None:
    files = (Path(result["output_path"], result["job_name"], sample["file"]) for sample in result["samples"][::-1])
    return next(filter(Path.is_file, files), None)


def _state(progress: dict[str, Any]) -> str:
    parts = [f"{progress['phase']}: step {progress['step']:,} of {progress['steps_total']:,}"]
    if progress["loss"] is not None:
        parts += [f"loss {progress['loss']:.4f}", f"{duration(progress['eta_seconds'])} left"]
    if progress["usd"]:
        parts.append(f"{dollars(progress['usd'])} so far")
    return ", ".join(parts)
