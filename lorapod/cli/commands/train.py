"""The commands that follow a job to its end and download its files: `train`, `resume` and `watch`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from lorapod.cli.commands.jobs import command_name, download_result, has_lost_id, status_as_json, warn_of_kept_pods
from lorapod.cli.flags import RequestFlags
from lorapod.cli.install import confirm_install
from lorapod.cli.progress import Shown, follow
from lorapod.cli.questions import TerminalQuestions, accept_endpoint, choose_pod
from lorapod.cli.request import build_request, set_nested
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client, Job, Offer, Status
from lorapod.client.arguments import is_request_file
from lorapod.client.defaults import name_after
from lorapod.client.display import describe_quote, offer_rows
from lorapod.client.proposal import Proposal
from lorapod.client.questions import Questions
from lorapod.client.resume import saved_step
from lorapod.core.errors import JobError
from lorapod.core.results import error_from, error_result, with_metadata
from lorapod.core.units import format_usd

_STOPPING = {
    "train": "Saving and stopping. Press Ctrl-C again to stop at once, without saving.",
    "generate": "Stopping. The pictures that are done are kept. Press Ctrl-C again to stop at once.",
}


def run_train(
    terminal: Terminal,
    flags: RequestFlags,
    *,
    endpoint: str | None,
    pod: str | None,
    image: str | None,
    webhook: str | None,
    out: Path | None,
    yes: bool,
    detach: bool,
    logs: bool,
) -> ExitCode:
    client = Client()
    request = build_request(flags)
    if image:
        set_nested(request, ["runpod", "image"], image)
    may_ask = terminal.is_interactive and not yes
    questions = TerminalQuestions(terminal) if may_ask else Questions()
    name = next((name_after(path) for path in flags.paths or [] if not is_request_file(path)), None)
    with terminal.spinner("Checking the job"):
        proposal = client.propose(request, questions, endpoint=endpoint, pod=pod, out=out, name=name, webhook=webhook)

    offer = proposal.offers[0]
    same_job = client.find_duplicate(offer)
    if same_job:
        terminal.info(f"This job was already started as {same_job.name}. To start a second job, pass another --name.")
    else:
        offer = confirm_offer(terminal, proposal, yes=yes)
    return submit_and_follow(terminal, client, offer, same_job=same_job, detach=detach, logs=logs)


def confirm_offer(terminal: Terminal, proposal: Proposal, *, yes: bool) -> Offer:
    """Show the quote, and return the offer that the user accepts. Raise if they accept none."""
    offer = proposal.offers[0]
    if proposal.why_not_here:
        accept = choose_pod if offer.where == "pod" else accept_endpoint
        return accept(terminal, proposal, may_ask=terminal.is_interactive and not yes)
    terminal.info_rows(offer_rows(offer))
    terminal.warn(*offer.warnings)
    if offer.costs_money and not yes:
        terminal.confirm("Start?")
    if offer.where == "local":
        confirm_install(terminal, yes=yes)
    return offer


def submit_and_follow(
    terminal: Terminal, client: Client, offer: Offer, *, same_job: Job | None = None, detach: bool, logs: bool
) -> ExitCode:
    """Start an accepted offer, or reconnect to the `same_job`. Show its progress, and download its files."""

    def submit() -> Job:
        if same_job:  # Nothing was confirmed, so nothing may be sent, even if that job has just ended.
            return same_job
        warning_count = len(offer.warnings)
        with terminal.spinner("Sending the job"):
            job = client.submit(offer)
        terminal.warn(*offer.warnings[warning_count:])  # submitting can add some
        return job

    return _start_and_follow(
        terminal,
        start=submit,
        find_started=lambda: client.find_duplicate(offer),
        shown=Shown(),
        out=offer.out,
        shown_warnings=offer.warnings,
        detach=detach,
        logs=logs,
    )


def run_resume(
    terminal: Terminal,
    name: str | None,
    *,
    endpoint: str | None,
    store: str | None,
    steps: str | None,
    max_cost_usd: float | None,
    yes: bool,
    detach: bool,
    logs: bool,
) -> ExitCode:
    job = Client().job(name, endpoint=endpoint, store=store)
    status = job.refresh()
    if not status.has_ended:
        advice = f"To follow it, run `lorapod watch {command_name(status)}`."
        raise JobError("conflict", f"{job.name} is still {status.state}. {advice}")

    costs_money = status.where != "local"
    total = job.check_resume(steps=steps, max_cost_usd=max_cost_usd)
    quote = job.quote_resume(total)
    span = f"from step {saved_step(status):,}" + (f" to step {total:,}" if total else "")
    rows = {"Job": f"{job.name}, resuming {span}", "Quote": describe_quote(quote)}
    if costs_money:
        cap = max_cost_usd or quote["max_cost_usd"]
        rows["Cap"] = f"{format_usd(cap)}, of which {format_usd(status.usd or 0)} is already spent" if cap else "none"
    terminal.info_rows(rows)
    warn_of_kept_pods(terminal, status)
    if costs_money and not yes:
        terminal.confirm("Resume?")

    def resume() -> Job:
        job.resume(steps=total, max_cost_usd=max_cost_usd)
        return job

    # The earlier runs' output would read as if this run had ended. An endpoint's log is not on this computer.
    shown = Shown(log_characters=0 if status.where == "endpoint" else len(job.log()))
    return _start_and_follow(terminal, start=resume, find_started=lambda: job, shown=shown, detach=detach, logs=logs)


def run_watch(
    terminal: Terminal, name: str | None, *, endpoint: str | None, store: str | None, out: Path | None, logs: bool
) -> ExitCode:
    job = Client().job(name, endpoint=endpoint, store=store)
    try:
        status = follow(terminal, job, logs=logs)
    except KeyboardInterrupt:
        terminal.info(f"{job.name} keeps running. To stop it, run `lorapod cancel {command_name(job.status)}`.")
        return ExitCode.INTERRUPTED
    return _report_end(terminal, job, status, out)


def _start_and_follow(
    terminal: Terminal,
    *,
    start: Callable[[], Job],
    find_started: Callable[[], Job | None],
    shown: Shown,
    out: Path | None = None,
    shown_warnings: Sequence[str] = (),
    detach: bool,
    logs: bool,
) -> ExitCode:
    """Start a job and show its progress. Ctrl-C saves and stops it.

    If Ctrl-C interrupts `start`, the job may be running and billed all the same, so `find_started` looks for it.
    """
    job = None
    try:
        job = start()
        status = follow(terminal, job, logs=logs, until=_is_safe_to_detach if detach else None, shown=shown)
    except KeyboardInterrupt:
        job = job or find_started()
        if job:
            status = _save_and_stop(terminal, job, shown)
            _report_end(terminal, job, status, out, shown_warnings)
        return ExitCode.INTERRUPTED

    if status.has_ended:
        return _report_end(terminal, job, status, out, shown_warnings)
    terminal.answer(
        f"{job.name} is {status.state}. To follow it and download its LoRA, run `lorapod watch {command_name(status)}`."
    )
    terminal.answer_json({"status": "success"} | status_as_json(status))
    return ExitCode.DONE


def _is_safe_to_detach(status: Status) -> bool:
    if status.where == "pod":
        return status.state == "running"  # a pod can remove itself only once it has started
    return status.where == "local" or bool(status.runpod_id)


def _save_and_stop(terminal: Terminal, job: Job, shown: Shown) -> Status:
    """Cancel the job and wait for its last save. A second Ctrl-C stops it at once."""
    with contextlib.suppress(KeyboardInterrupt):
        terminal.info(_STOPPING[job.action])
        job.cancel()
        return follow(terminal, job, logs=False, shown=shown)
    job.interrupt()
    return follow(terminal, job, logs=False, until=has_lost_id, shown=shown)


def _report_end(
    terminal: Terminal, job: Job, status: Status, out: Path | None, shown_warnings: Sequence[str] = ()
) -> ExitCode:
    """Download the files of a job that has ended, or print its error if it failed."""
    if status.state != "failed" or job.action == "generate":
        return download_result(terminal, job, out, shown_warnings)

    assert status.result is not None
    error = error_from(status.result)
    error.job_name = job.name
    terminal.error(error, with_metadata(error_result(error), status.metadata))
    warn_of_kept_pods(terminal, status)
    if status.step and not status.kept_pods:
        terminal.info(f"To download the last saved LoRA, run `lorapod pull {command_name(status)}`.")
        terminal.info(f"Once the cause is fixed, resume the job with `lorapod resume {command_name(status)}`.")
    return ExitCode.FAILED
