"""`jobs`, `pull` and `cancel`."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.cli.progress import Display
from lorapod.cli.terminal import Exit, Terminal
from lorapod.client import Client, Job, Status
from lorapod.core.errors import JobError
from lorapod.core.units import dollars


def jobs(terminal: Terminal) -> Exit:
    client = Client()
    with terminal.err.status("Asking"):
        statuses = client.statuses()
    terminal.answer({"status": "success", "jobs": [status_as_json(status) for status in statuses]})
    if not terminal.as_json:
        if statuses:
            terminal.table(["Name", "Model", "Where", "State", "Step", "Cost", "Started"], map(_row, statuses))
        else:
            terminal.say("There are no jobs yet.", is_answer=True)
    for status in (each for each in statuses if each.kept_pods):
        pods = ", ".join(status.kept_pods)
        terminal.warn(f"The volume of stopped pod {pods} is billed until `lorapod cancel {status.name}` removes it.")
    if any(status.state == "paused" for status in statuses):
        terminal.say("`lorapod watch NAME` goes on with a paused job.")
    troubles = dict.fromkeys(filter(None, [client.trouble, *(status.trouble for status in statuses)]))
    terminal.warn(*(f"This list may be out of date. {trouble}" for trouble in troubles))
    return Exit.FAILED if troubles else Exit.DONE


def pull(terminal: Terminal, name: str | None, *, out: Path | None) -> Exit:
    job = Client().job(name)
    job.refresh()
    return hand_over(terminal, job, out, [])


def cancel(terminal: Terminal, name: str | None, *, force: bool) -> Exit:
    client = Client()
    going = [job.name for job in client.jobs() if not job.status.has_ended]
    if name is None and going[1:]:
        raise JobError("invalid_request", f"Several jobs are under way: name one of {', '.join(going)}.")
    job = client.job(name or next(iter(going), None))
    job.cancel(force=force)
    status = follow(terminal, job, logs=False)
    terminal.say(f"{job.name} has {status.state} at step {status.step:,}.", is_answer=True)
    if status.where == "endpoint" and not status.runpod_id:
        terminal.warn(status.detail)
    if status.step:
        terminal.say(f"`lorapod pull {job.name}` fetches its LoRA.")
    terminal.answer({"status": "success"} | status_as_json(status))
    return Exit.DONE


def follow(terminal: Terminal, job: Job, *, logs: bool, until: Callable[[Status], bool] | None = None) -> Status:
    with Display(terminal, job, logs=logs) as display:
        display.show(job.status)
        for status in job.follow():
            display.show(status)
            if until and until(status):
                break
    return status


def hand_over(terminal: Terminal, job: Job, out: Path | None, told: list[str]) -> Exit:
    """`told` has the warnings that have been shown already."""
    try:
        with terminal.err.status("Fetching") as spinner:
            result = job.fetch(out, lambda name: spinner.update(terminal.text(f"Fetching {name}")))
    except JobError as error:
        raise error.followed_by(f"`lorapod pull {job.name}` tries again.") from None
    status = job.status
    terminal.warn(*(warning for warning in result["warnings"] if warning not in told))
    steps = f"step {result['steps_done']:,}" + (f" of {result['steps_total']:,}" if result["steps_total"] else "")
    spent = f", for {dollars(status.usd)}" if status.usd else ""
    if result["finished"]:
        terminal.say(f"{job.name} has finished at {steps}{spent}.", "green", is_answer=True)
    elif status.has_ended:
        terminal.say(f"{job.name} is saved at {steps}{spent}. {status.detail}", "yellow", is_answer=True)
        more = " --max-cost-usd N" if result["stop_reason"] == "cost_cap" else ""
        terminal.say(f"`lorapod resume {job.name}{more}` goes on.")
    else:
        terminal.say(f"{job.name} is {status.state}, and its newest save is of {steps}.", "yellow", is_answer=True)
    files = {f"LoRA ({lora['expert']})" if lora.get("expert") else "LoRA": lora["path"] for lora in result["loras"]}
    if files := files | ({"Report": result["report"]["path"]} if result["report"] else {}):
        terminal.rows(files, is_answer=True)
    terminal.answer(result)
    return Exit.DONE if result["finished"] else Exit.UNFINISHED


def status_as_json(status: Status) -> dict[str, Any]:
    values = dataclasses.asdict(status)
    return {"job_name": values.pop("name")} | {key: value for key, value in values.items() if key != "result"}


def _row(status: Status) -> list[str]:
    return [
        status.name,
        status.model,
        {"local": "here", "endpoint": f"endpoint {status.endpoint}", "pod": f"pod {status.runpod_id or ''}"}[
            status.where
        ],
        status.state,
        f"{status.step:,}" + (f"/{status.steps_total:,}" if status.steps_total else ""),
        "" if status.usd is None else dollars(status.usd),
        time.strftime("%b %d %H:%M", time.localtime(status.created)),
    ]
