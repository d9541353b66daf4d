"""The commands that manage existing jobs: `jobs`, `pull` and `cancel`."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorapod.cli.pictures import download_pictures
from lorapod.cli.progress import follow, step_fraction
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client, Job, Status
from lorapod.client.display import count_pictures, describe_kept_pods, other_recommended_step
from lorapod.client.generate_command import example_prompt, generate_command, needs_a_picture
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.units import format_usd
from lorapod.core.validation import as_list


def run_jobs(terminal: Terminal) -> ExitCode:
    client = Client()
    with terminal.spinner("Checking the jobs"):
        statuses = client.statuses()
    if terminal.as_json:
        terminal.answer_json({"status": "success", "jobs": [status_as_json(status) for status in statuses]})
    elif statuses:
        name_counts = collections.Counter(status.name for status in statuses)
        rows = [_job_row(status, is_name_shared=name_counts[status.name] > 1) for status in statuses]
        terminal.answer_table(["Name", "Model", "Where", "State", "Step", "Cost", "Started"], rows)
    else:
        terminal.answer("There are no jobs yet.")

    for status in statuses:
        warn_of_kept_pods(terminal, status)
    if any(status.state == "paused" for status in statuses):
        terminal.info("To resume a paused job, run `lorapod watch NAME`.")

    refresh_errors = [client.trouble, *(status.trouble for status in statuses)]
    distinct_errors = dict.fromkeys(error for error in refresh_errors if error)
    for error in distinct_errors:
        terminal.warn(f"This list may be out of date. {error}")
    return ExitCode.FAILED if distinct_errors else ExitCode.DONE


def run_pull(
    terminal: Terminal, name: str | None, *, endpoint: str | None, store: str | None, out: Path | None
) -> ExitCode:
    return download_result(terminal, job_to_pull(terminal, name, endpoint=endpoint, store=store), out)


def job_to_pull(terminal: Terminal, name: str | None, *, endpoint: str | None, store: str | None) -> Job:
    """Find a job, and have its kept pods upload their saves."""
    job = Client().job(name, endpoint=endpoint, store=store)
    if not job.refresh().step:
        trained = [other for other in _jobs_named(job.name) if other.status.step]
        if trained:
            terminal.info(f"Another job of this name has trained. For its LoRA, run `lorapod pull {trained[-1].id}`.")
    try:
        with terminal.spinner("Checking the job"):
            job.recover(terminal.info)
    except JobError as error:
        terminal.warn(str(error))
    return job


def run_cancel(
    terminal: Terminal, name: str | None, *, endpoint: str | None, store: str | None, force: bool
) -> ExitCode:
    client = Client()
    name = name or None
    jobs = client.jobs() + client.jobs("generate") if endpoint is None and store is None else []
    running = [job for job in jobs if name in (None, job.name) and not job.status.has_ended]
    if len(running) > 1:
        names = ", ".join(command_name(job.status) for job in running)
        raise JobError(
            "invalid_request", f"Several jobs are in progress: {names}. Choose one with `lorapod cancel NAME`."
        )
    # A later job of the same name may have ended.
    job = running[0] if running else client.job(name, endpoint=endpoint, store=store)
    if force:
        _force_cancel(terminal, job)
    else:
        job.cancel()
    status = follow(terminal, job, logs=False, until=has_lost_id if force else None)

    if status.has_ended and job.action == "generate":
        terminal.answer(f"{job.name} has {status.state} after {count_pictures(status.step)}.")
    elif status.has_ended:
        terminal.answer(f"{job.name} has {status.state} at step {status.step:,}.")
    else:
        terminal.answer(f"{job.name} is {status.state}.")
        terminal.warn(status.detail)
    warn_of_kept_pods(terminal, status)
    if status.step and not status.kept_pods:
        files = "LoRA" if job.action == "train" else "pictures"
        terminal.info(f"To download its {files}, run `lorapod pull {command_name(status)}`.")
    for other in client.jobs("generate"):
        if other.id != job.id and not other.status.has_ended:
            terminal.info(f"{other.name} is still generating. To stop it, run `lorapod cancel {other.name}`.")
    terminal.answer_json({"status": "success"} | status_as_json(status))
    return ExitCode.DONE


def command_name(status: Status) -> str:
    """Return the NAME that selects this job in a command. It is the job's id if another job has the same name."""
    return status.job_id if len(_jobs_named(status.name)) > 1 else status.name


def _jobs_named(name: str) -> list[Job]:
    return [job for job in Client().jobs() if job.name == name]


def has_lost_id(status: Status) -> bool:
    """Tell whether a job cannot be cancelled until a worker takes it. The guard then cancels it."""
    return status.where == "endpoint" and not (status.runpod_id or status.has_ended)


def _force_cancel(terminal: Terminal, job: Job) -> None:
    """End a job at once, and say what that discards."""
    before = job.status
    job.cancel(force=True)
    if job.action == "train" and before.where == "pod" and (before.kept_pods or not before.has_ended):
        terminal.warn("The job's pod was removed with its volume. Any save that was not in the store is discarded.")


def warn_of_kept_pods(terminal: Terminal, status: Status) -> None:
    kept = describe_kept_pods(status)
    if not kept:
        return
    name = command_name(status)
    if status.has_ended:
        advice = f"Once the store works, run `lorapod pull {name}` to get the LoRA and remove the pod."
    else:
        advice = "It is removed when the job finishes."
    terminal.warn(f"{kept} {advice} To discard it, run `lorapod cancel --force {name}`.")


def download_result(
    terminal: Terminal,
    job: Job,
    out: Path | None,
    shown_warnings: Sequence[str] = (),
    *,
    saves: list[dict[str, Any]] | None = None,
) -> ExitCode:
    """Download a job's files, and print where they are and how far the job got. No warning is shown twice.

    `saves` are all of the job's, if they have just been downloaded.
    """
    if job.action == "generate":
        return download_pictures(terminal, job, out, shown_warnings)
    try:
        with terminal.spinner("Downloading") as spinner:
            result = job.fetch(
                out, lambda name: spinner.update(terminal.safe_text(f"Downloading {name}")), recover=False
            )
    except JobError as error:
        warn_of_kept_pods(terminal, job.status)
        advice = f"To try the download again, run `lorapod pull {command_name(job.status)}`."
        raise error.followed_by(advice) from None

    terminal.warn(*(warning for warning in result["warnings"] if warning not in shown_warnings))
    _print_outcome(terminal, job, result)
    for namesake in _jobs_named(job.name):  # A second `train` makes a new job, and the first one's pod is still billed.
        warn_of_kept_pods(terminal, job.status if namesake.id == job.id else namesake.status)
    files = _file_rows(result)
    if files:
        terminal.answer_rows(files)
    if result.get("advice"):
        terminal.info(result["advice"])
    if saves:
        result = result | {"saves": saves}
    else:
        _print_other_saves(terminal, job, result)
    if result["loras"]:
        print_how_to_try(terminal, job, other_recommended_step(result))
    terminal.answer_json(result)
    return ExitCode.DONE if result["finished"] else ExitCode.UNFINISHED


def print_how_to_try(terminal: Terminal, job: Job, step: int | None = None) -> None:
    """Print a command that generates with the job's `loras`, or with the save of `step`."""
    params = job.request.get("params") or {}
    config = params.get("config") or {}
    places = [params, config, *as_list(params.get("datasets") or []), *as_list(config.get("datasets") or [])]
    trigger_word = next(filter(None, (place.get("trigger_word") for place in places if isinstance(place, dict))), None)
    flags = ["--control", "photo.jpg"] if needs_a_picture(job.status.model) else []
    if step:
        flags += ["--step", str(step)]
    command = generate_command([command_name(job.status)], [example_prompt(trigger_word)], flags)
    terminal.info(f"To try the LoRA, run: {command}")


def status_as_json(status: Status) -> dict[str, Any]:
    fields = dataclasses.asdict(status)
    del fields["result"]
    name = fields.pop("name")
    return {"job_name": name} | fields


def _print_outcome(terminal: Terminal, job: Job, result: Result) -> None:
    status = job.status
    step = f"step {result['steps_done']:,}"
    if result["steps_total"]:
        step += f" of {result['steps_total']:,}"
    cost = f" and has cost {format_usd(status.usd)}" if status.usd else ""

    if result["finished"]:
        terminal.answer(f"{job.name} has finished at {step}{cost}.", "green")
        if result.get("replayed"):
            terminal.info("These are the files of an earlier run. Nothing new was trained.")
    elif not result["loras"]:
        terminal.answer(f"{job.name} has no LoRA in the store{cost}. {status.detail}".strip(), "yellow")
        if status.state == "stopped":
            _print_how_to_resume(terminal, job, result)
    elif status.has_ended:
        terminal.answer(f"{job.name} is saved at {step}{cost}. {status.detail}", "yellow")
        _print_how_to_resume(terminal, job, result)
    else:
        terminal.answer(f"{job.name} is {status.state}. It was last saved at {step}.", "yellow")


def _print_other_saves(terminal: Terminal, job: Job, result: Result) -> None:
    name = command_name(job.status)
    step = other_recommended_step(result)
    if step:
        terminal.info(f"To download that save, run `lorapod pull {name} --step {step}`.")
    elif result["saves"][1:]:
        terminal.info(f"To compare the job's saves, run `lorapod saves {name}`.")


def _print_how_to_resume(terminal: Terminal, job: Job, result: Result) -> None:
    command = f"lorapod resume {command_name(job.status)}"
    if result["stop_reason"] == "cost_cap":
        terminal.info(f"To resume the job, run `{command} --max-cost-usd N`, where N is a higher spending cap.")
    else:
        terminal.info(f"To resume the job, run `{command}`.")


def _file_rows(result: Result) -> dict[str, str]:
    rows = {}
    for lora in result["loras"]:
        label = f"LoRA ({lora['expert']})" if lora.get("expert") else "LoRA"
        rows[label] = lora["path"]
    if result["report"]:
        rows["Report"] = result["report"]["path"]
    return rows


def _job_row(status: Status, *, is_name_shared: bool) -> list[str]:
    locations = {"local": "local", "endpoint": f"endpoint {status.endpoint}", "pod": f"pod {status.runpod_id or ''}"}
    cost = "" if status.usd is None else format_usd(status.usd)
    started = time.strftime("%b %d %H:%M", time.localtime(status.created))
    name = status.job_id if is_name_shared else status.name
    return [name, status.model, locations[status.where], status.state, step_fraction(status), cost, started]
