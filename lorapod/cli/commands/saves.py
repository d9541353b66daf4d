"""The commands for a job's saves: `saves`, `pull --step`, `pull --all` and `publish`."""

from pathlib import Path
from typing import Any

from lorapod.cli.commands.jobs import command_name, download_result, job_to_pull, print_how_to_try
from lorapod.cli.number_lists import split_numbers
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client
from lorapod.core.errors import JobError
from lorapod.core.units import format_bytes
from lorapod.core.validation import format_value

_MAX_STEP_DIGITS = 9
_SCORES = ("likeness", "copying", "drift")


def _size(save: dict[str, Any]) -> str:
    sizes = [lora.get("bytes") for lora in save["loras"]]
    return format_bytes(sum(sizes)) if all(sizes) else ""


def run_saves(terminal: Terminal, name: str | None, *, endpoint: str | None, store: str | None) -> ExitCode:
    job = Client().job(name, endpoint=endpoint, store=store)
    with terminal.spinner("Reading the store"):
        status = job.refresh()
        found = job.compare_saves()
    if not found["saves"]:
        terminal.answer(f"{job.name} has no LoRA in its store, {job.store().location}.")
    else:
        if not terminal.as_json:
            _print_scores(terminal, found["saves"], found["recommended_step"])
        if found["advice"]:
            terminal.info(found["advice"])
        step = found["recommended_step"] or "N"
        which = "the recommended save (*)" if found["recommended_step"] else "a save"
        terminal.info(f"To download {which}, run `lorapod pull {command_name(status)} --step {step}`.")
        print_how_to_try(terminal, job, found["recommended_step"])
    terminal.answer_json({"status": "success", "job_name": job.name} | found)
    return ExitCode.DONE


def run_pull_saves(
    terminal: Terminal,
    name: str | None,
    *,
    endpoint: str | None,
    store: str | None,
    step_texts: list[str] | None,
    all_saves: bool,
    out: Path | None,
) -> ExitCode:
    if all_saves and step_texts is not None:
        raise JobError("invalid_request", "--all includes every step. Pass only one of --step and --all.")
    steps = None if step_texts is None else [_parse_step(part) for part in split_numbers("--step", step_texts)]
    job = job_to_pull(terminal, name, endpoint=endpoint, store=store)
    with terminal.spinner("Downloading") as spinner:
        saves = job.fetch_saves(steps, out, lambda file: spinner.update(terminal.safe_text(f"Downloading {file}")))
    if all_saves:
        _print_paths(terminal, saves)
        return download_result(terminal, job, out, saves=saves)
    if not terminal.as_json:
        _print_paths(terminal, saves)
    terminal.answer_json({"status": "success", "job_name": job.name, "saves": saves})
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


def _print_scores(terminal: Terminal, saves: list[dict[str, Any]], recommended_step: int | None) -> None:
    """Print a row for each save. A score has a column only if some save has it. There is no room for paths."""
    scores = [name for name in _SCORES if any(name in save for save in saves)]
    rows = []
    for save in saves:
        mark = " *" if save["step"] == recommended_step else ""
        numbers = [f"{save[name]:.2f}" if name in save else "" for name in scores]
        files = "\n".join(lora["file"] for lora in save["loras"])
        rows.append([f"{save['step']}{mark}", *numbers, _size(save), files])
    terminal.answer_table(["Step", *map(str.capitalize, scores), "Size", "File"], rows)


def _print_paths(terminal: Terminal, saves: list[dict[str, Any]]) -> None:
    """Print where each downloaded save is."""
    rows = [[save["step"], _size(save), "\n".join(lora["path"] for lora in save["loras"])] for save in saves]
    terminal.answer_table(["Step", "Size", "File"], rows)
