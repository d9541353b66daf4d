"""`train`, `resume` and `watch`: seeing a job through to its files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.cli.commands.jobs import follow, hand_over, status_as_json
from lorapod.cli.flags import RequestFlags
from lorapod.cli.request import assign, request_of
from lorapod.cli.terminal import Exit, Terminal
from lorapod.client import Client, Job, Status
from lorapod.client.display import offer_rows, quote_in_words
from lorapod.core.errors import JobError
from lorapod.core.units import dollars


def train(
    terminal: Terminal,
    flags: RequestFlags,
    where: dict[str, Any],
    *,
    image: str | None,
    yes: bool,
    detach: bool,
    logs: bool,
) -> Exit:
    client, request = Client(), request_of(flags)
    if image:
        assign(request, ["runpod", "image"], image)
    with terminal.err.status("Checking the job"):
        offer = client.prepare(request, **where)
    if twin := client.twin_of(offer):
        terminal.say(f"This job has been started already, as {twin.name}. For a second one, pass another --name.")
    else:
        terminal.rows(offer_rows(offer))
        terminal.warn(*offer.warnings)
        terminal.confirm("Start?", yes=yes or not offer.costs_money)
    told = len(offer.warnings)

    def start() -> Job:
        with terminal.err.status("Sending the job"):
            job = client.submit(offer)
        terminal.warn(*offer.warnings[told:])
        return job

    return _see_through(
        terminal, start, lambda: client.twin_of(offer), offer.out, offer.warnings, detach=detach, logs=logs
    )


def resume(
    terminal: Terminal,
    *,
    name: str | None,
    steps: int | None,
    max_cost_usd: float | None,
    yes: bool,
    detach: bool,
    logs: bool,
) -> Exit:
    job = Client().job(name)
    if not (status := job.refresh()).has_ended:
        raise JobError("conflict", f"{job.name} is {status.state}: follow it with `lorapod watch {job.name}`.")
    rows = {"Job": f"{job.name}, from step {status.step:,}", "Quote": quote_in_words(job.quote_to_go_on(steps))}
    if status.where != "local":
        cap = max_cost_usd or status.max_cost_usd
        rows["Cap"] = f"{dollars(cap)}, of which {dollars(status.usd or 0)} is spent" if cap else "none"
    terminal.rows(rows)
    terminal.confirm("Go on?", yes=yes or status.where == "local")

    def start() -> Job:
        job.resume(steps=steps, max_cost_usd=max_cost_usd)
        return job

    return _see_through(terminal, start, lambda: job, None, [], detach=detach, logs=logs)


def watch(terminal: Terminal, name: str | None, *, out: Path | None, logs: bool) -> Exit:
    job = Client().job(name)
    try:
        status = follow(terminal, job, logs=logs)
    except KeyboardInterrupt:
        terminal.say(f"{job.name} goes on. `lorapod cancel {job.name}` stops it.")
        return Exit.INTERRUPTED
    return _end(terminal, job, status, out, [])


def _see_through(
    terminal: Terminal,
    start: Callable[[], Job],
    started: Callable[[], Job | None],
    out: Path | None,
    told: list[str],
    *,
    detach: bool,
    logs: bool,
) -> Exit:
    """`started` finds a job whose start was interrupted."""
    job = None
    try:
        job = start()
        status = follow(terminal, job, logs=logs, until=_can_be_left if detach else None)
    except KeyboardInterrupt:
        if job := job or started():
            _end(terminal, job, _stop(terminal, job), out, told)
        return Exit.INTERRUPTED
    if status.has_ended:
        return _end(terminal, job, status, out, told)
    terminal.say(
        f"{job.name} is {status.state}. `lorapod watch {job.name}` follows it and fetches its LoRA.", is_answer=True
    )
    terminal.answer({"status": "success"} | status_as_json(status))
    return Exit.DONE


def _can_be_left(status: Status) -> bool:
    """A pod can remove itself only once it has started."""
    return status.state == "running" if status.where == "pod" else bool(status.runpod_id or status.where == "local")


def _stop(terminal: Terminal, job: Job) -> Status:
    with contextlib.suppress(KeyboardInterrupt):
        terminal.say("Saving and stopping. Ctrl-C again stops at once, without a last save.")
        job.cancel()
        return follow(terminal, job, logs=False)
    job.cancel(force=True)
    return follow(terminal, job, logs=False)


def _end(terminal: Terminal, job: Job, status: Status, out: Path | None, told: list[str]) -> Exit:
    if status.state == "failed":
        assert status.result is not None
        error = JobError(status.result["code"], status.result["error"])
        error.job_name = job.name
        terminal.fail(error)
        if status.step:
            terminal.say(f"`lorapod pull {job.name}` fetches its last save, and `lorapod resume {job.name}` goes on.")
        return Exit.FAILED
    return hand_over(terminal, job, out, told)
