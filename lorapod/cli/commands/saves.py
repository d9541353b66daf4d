"""The commands for a job's saves: `saves`, `pull --step`, `pull --all` and `publish`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.cli.commands.jobs import command_name, download_result, job_to_pull, print_how_to_try
from lorapod.cli.number_lists import split_numbers
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client, Job
from lorapod.core.errors import JobError
from lorapod.core.units import format_bytes
from lorapod.core.validation import format_value

_MAX_STEP_DIGITS = 9


def _size(save: dict[str, Any]) -> str:
    sizes = [lora.get("bytes") for lora in save["loras"]]
    return format_bytes(sum(sizes)) if all(sizes) else ""


def _files(save: dict[str, Any]) -> str:
    """Name a save's files, by their paths if they are on this computer."""
    return "\n".join(lora.get("path") or lora["file"] for lora in save["loras"])


# The table's headings, and how each cell is made from an entry of `saves`.
_COLUMNS: dict[str, Callable[[dict[str, Any]], str]] = {
    "Step": lambda save: str(save["step"]),
    "Size": _size,
    "File": _files,
}


def run_saves(terminal: Terminal, name: str | None) -> ExitCode:
    job = Client().job(name)
    with terminal.spinner("Reading the store"):
        status = job.refresh()
        saves = job.saves()
    if saves:
        _print_saves(terminal, job, saves)
        terminal.info(f"To download a save, run `lorapod pull {command_name(status)} --step N`.")
        print_how_to_try(terminal, job)
    else:
        terminal.answer(f"{job.name} has no LoRA in the store.")
        terminal.answer_json({"status": "success", "job_name": job.name, "saves": []})
    return ExitCode.DONE


def run_pull_saves(
    terminal: Terminal, name: str | None, *, step_texts: list[str] | None, all_saves: bool, out: Path | None
) -> ExitCode:
    if all_saves and step_texts is not None:
        raise JobError("invalid_request", "--all includes every step. Pass only one of --step and --all.")
    steps = None if step_texts is None else [_parse_step(part) for part in split_numbers("--step", step_texts)]
    job = job_to_pull(terminal, name)
    with terminal.spinner("Downloading") as spinner:
        saves = job.fetch_saves(steps, out, lambda file: spinner.update(terminal.safe_text(f"Downloading {file}")))
    if all_saves:
        terminal.answer_table(list(_COLUMNS), map(_row, saves))
        return download_result(terminal, job, out, saves=saves)
    _print_saves(terminal, job, saves)
    return ExitCode.DONE


def run_publish(
    terminal: Terminal,
    name: str | None,
    *,
    repo: str,
    step_text: str | None,
    public: bool,
    replace: bool,
    previews: bool,
) -> ExitCode:
    step = None if step_text is None else _parse_step(step_text)
    job = Client().job(name)
    with terminal.spinner("Publishing") as spinner:
        job.refresh()
        result = job.publish(
            repo,
            step=step,
            public=public,
            replace=replace,
            previews=previews,
            on_file=lambda text: spinner.update(terminal.safe_text(f"Publishing {text}")),
        )
    terminal.warn(*result["warnings"])
    visibility = "private" if result["private"] else "public"
    terminal.answer(f"Step {result['step']} of {job.name} is in the {visibility} repo {result['url']}", "green")
    terminal.answer_json(result)
    return ExitCode.DONE


def _parse_step(text: str) -> int:
    digits = text.strip()
    if not (digits.isascii() and digits.isdigit() and len(digits) <= _MAX_STEP_DIGITS):
        raise JobError(
            "invalid_request",
            f"--step must be a whole number, such as 1500, not {format_value(text)}. `lorapod saves` lists the steps.",
        )
    return int(digits)


def _row(save: dict[str, Any]) -> list[str]:
    return [cell(save) for cell in _COLUMNS.values()]


def _print_saves(terminal: Terminal, job: Job, saves: list[dict[str, Any]]) -> None:
    if not terminal.as_json:
        terminal.answer_table(list(_COLUMNS), map(_row, saves))
    terminal.answer_json({"status": "success", "job_name": job.name, "saves": saves})
