"""A job's messages on Discord: one that is edited as it goes, over all of its attempts, and a last one."""

import asyncio
import logging
import os
import time
from pathlib import Path
from typing import Any

from lorapod.amounts import dollars, duration
from lorapod.context import Context
from lorapod.discord import Webhook, escaped
from lorapod.errors import JobError
from lorapod.job.attempt import Attempt
from lorapod.process.waiting import until

log = logging.getLogger(__name__)
EDIT_SECONDS = 15.0  # a webhook takes about 30 calls a minute, from all jobs together
_LAST_SECONDS = 6.0  # the GPU is paid for meanwhile
_STOPS = {"deadline": "its deadline", "cost_cap": "its spending cap", "terminated": "request"}


class Notices:
    """Does nothing without DISCORD_WEBHOOK_URL."""

    def __init__(self, name: str, model: str, context: Context) -> None:
        url = os.environ.get("DISCORD_WEBHOOK_URL", "").strip()
        self._webhook, self._context = Webhook(url) if url else None, context
        self._title = f"**{escaped(name)}** ({escaped(model)})"
        self._message: str | None = None

    def follow(self, attempt: Attempt) -> None:
        if self._webhook:
            attempt.stack.callback(asyncio.create_task(self._keep_editing(self._webhook, attempt)).cancel)

    async def tell_result(self, result: dict[str, Any]) -> None:
        if not self._webhook or (result["replayed"] and not self._message):
            return
        steps, cost = f"{result['steps_done']:,} of {result['steps_total']:,} steps", result["cost"]
        spent = duration(cost["total_seconds"]) + (f", {dollars(cost['total_usd'])}" if cost["total_usd"] else "")
        how = "finished" if result["finished"] else f"stopped at {_STOPS[result['stop_reason']]}, and can go on"
        where = f"\n{result['store'] or result['output_path']}/{result['job_name']}" if result["loras"] else ""
        files = (Path(result["output_path"], result["job_name"], sample["file"]) for sample in result["samples"][::-1])
        is_last = not (result["stop_reason"] == "deadline" and self._context.deployed)  # a client sends it again
        await self._end(f"{how}: {steps}, {spent}{where}", next(filter(Path.is_file, files), None), is_last=is_last)

    async def tell_failure(self, error: JobError) -> None:
        await self._end(f"failed ({error.code}): {error}", None, is_last=True)

    async def _keep_editing(self, webhook: Webhook, attempt: Attempt) -> None:
        ledger = attempt.ledger
        while not ledger.begun:
            await asyncio.sleep(0.1)
        unfinished = [other for other in ledger.others if other.notice and other.ended in (None, *_STOPS)]
        self._message = max(unfinished, key=lambda other: other.updated).notice if unfinished else None
        shown = self._line(_state(ledger.own.progress))
        if not (self._message and await webhook.edit(self._message, shown)):
            self._message = await webhook.post(shown)
        ledger.own.notice = self._message
        ledger.note_change()
        while self._message:
            await asyncio.sleep(EDIT_SECONDS)
            if (line := self._line(_state(ledger.own.progress))) != shown:
                self._message = self._message if await webhook.edit(self._message, shown := line) else None

    async def _end(self, text: str, preview: Path | None, *, is_last: bool) -> None:
        async def send(webhook: Webhook) -> None:
            if is_last:
                await webhook.post(self._line(text), preview)
            if self._message:
                await webhook.edit(self._message, self._line(text.partition("\n")[0]))

        if self._webhook:
            end, deadline = time.monotonic() + _LAST_SECONDS, self._context.deadline
            try:
                await until(lambda: time.monotonic() > end or deadline.has_passed(), send(self._webhook))
            except Exception as error:
                log.info("The last message for Discord was given up (%s)", type(error).__name__)

    def _line(self, text: str) -> str:
        return f"{self._title} {escaped(self._context.redactor.text(text))}"


def _state(progress: dict[str, Any]) -> str:
    parts = [f"{progress['phase']}: step {progress['step']:,} of {progress['steps_total']:,}"]
    if progress["loss"] is not None:
        parts += [f"loss {progress['loss']:.4f}", f"{duration(progress['eta_seconds'])} left"]
    if progress["usd"]:
        parts.append(f"{dollars(progress['usd'])} so far")
    return ", ".join(parts)
