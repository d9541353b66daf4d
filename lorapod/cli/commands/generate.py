"""The command `generate`."""

import contextlib
from pathlib import Path

from lorapod.cli.commands.jobs import command_name
from lorapod.cli.commands.train import confirm_offer, submit_and_follow
from lorapod.cli.generate_flags import GenerateFlags, build_generate_request, require_lora_for_flags
from lorapod.cli.questions import TerminalQuestions
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client, JobError
from lorapod.client.generation.trained_jobs import UnknownJobError
from lorapod.client.questions import Questions

_STRAY_WORD_FIX = "If that word is part of a prompt, put the prompt in quotes. Write a list of numbers as 0.6,0.8."


def run_generate(
    terminal: Terminal,
    flags: GenerateFlags,
    *,
    endpoint: str | None,
    pod: str | None,
    out: Path | None,
    yes: bool,
    logs: bool,
) -> ExitCode:
    client = Client()
    request = build_generate_request(flags)
    latest_jobs = client.jobs()[-1:]
    if latest_jobs and not (flags.loras or flags.model):
        latest = latest_jobs[0].status
        name = latest.job_id if flags.store else command_name(latest)  # That store may have another job of its name.
        request["params"]["loras"] = [{"name": name}]
    entries = request["params"].get("loras", [])
    require_lora_for_flags(flags, entries)
    may_ask = terminal.is_interactive and not yes
    questions = TerminalQuestions(terminal) if may_ask else Questions()
    with terminal.spinner("Checking the request"):
        for entry in entries:
            if "name" in entry and not flags.store:
                with contextlib.suppress(JobError):  # As in `pull`, this finds a pod that another computer started.
                    client.job(entry["name"])
        try:
            proposal = client.propose(request, questions, endpoint=endpoint, pod=pod, out=out)
        except UnknownJobError as error:
            if entries[1:]:
                raise error.followed_by(_STRAY_WORD_FIX) from None
            raise
    offer = confirm_offer(terminal, proposal, yes=yes)
    return submit_and_follow(terminal, client, offer, detach=False, logs=logs)
