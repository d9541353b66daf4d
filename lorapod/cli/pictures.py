"""The end of a job that generates: downloading its pictures, and saying where they are."""

from collections.abc import Sequence
from pathlib import Path

from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Job
from lorapod.client.display import count_pictures
from lorapod.client.picture_download import error_of
from lorapod.core.errors import JobError
from lorapod.core.units import format_usd


def download_pictures(terminal: Terminal, job: Job, out: Path | None, shown_warnings: Sequence[str]) -> ExitCode:
    """Download the pictures that are done, also after a failure. No warning is shown twice."""
    try:
        with terminal.spinner("Downloading"):
            result = job.fetch(out)
    except JobError as error:
        raise error.followed_by(f"To try the download again, run `lorapod pull {job.name}`.") from None

    terminal.warn(*(warning for warning in result["warnings"] if warning not in shown_warnings))
    status = job.status
    images = result["images"]
    cost = f" for {format_usd(status.usd)}" if status.usd else ""
    has_failed = result["status"] == "error"
    if result.get("finished"):
        terminal.answer(f"Generated {count_pictures(len(images))}{cost}.", "green")
    elif images or not has_failed:
        detail = "" if has_failed else status.detail
        terminal.answer(f"Generated {len(images)} of {status.steps_total or 'the'} pictures{cost}. {detail}", "yellow")
    if images:
        rows = {"Pictures": result["folder"]} if images[1:] else {"Picture": images[0]["path"]}
        if result["sheet"]:
            rows["Contact sheet"] = result["sheet"]["path"]
        if "seed" in images[0]:
            rows["Seed"] = ", ".join(dict.fromkeys(str(image["seed"]) for image in images))
        terminal.answer_rows(rows)

    if has_failed:
        terminal.error(error_of(result), result)
        return ExitCode.FAILED
    terminal.answer_json(result)
    return ExitCode.DONE if result["finished"] else ExitCode.UNFINISHED
