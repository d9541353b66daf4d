"""The command `caption`."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from lorapod.cli.flags import RequestFlags
from lorapod.cli.install import confirm_install
from lorapod.cli.request import build_request
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client
from lorapod.client.captioning.run import CaptionOffer
from lorapod.client.display import CAPTION_PHASE_LABELS, describe_quote
from lorapod.core.units import format_count, format_usd

_LIMITS = {"deadline": "the time limit", "cost_cap": "the spending cap"}
_MOST_SHOWN = 20


def run_caption(
    terminal: Terminal,
    flags: RequestFlags,
    *,
    endpoint: str | None,
    pod: str | None,
    out: Path | None,
    overwrite: bool,
    yes: bool,
) -> ExitCode:
    shown_warnings: list[str] = []

    def confirm(offer: CaptionOffer) -> None:
        with terminal.pausing_spinner():
            terminal.info_rows(_rows(offer))
            terminal.warn(*offer.warnings)
            shown_warnings.extend(offer.warnings)
            if offer.quote is None:
                confirm_install(terminal, yes=yes)
            elif not yes:
                terminal.confirm("Start?")

    request = build_request(flags)
    with _stopping_as_by_ctrl_c(), terminal.spinner("Checking the dataset") as spinner:
        result = Client().caption(
            request,
            endpoint=endpoint,
            pod=pod,
            out=out,
            overwrite=overwrite or flags.caption == "all",
            confirm=confirm,
            on_phase=lambda phase: spinner.update(CAPTION_PHASE_LABELS.get(phase, "Working")),
        )
    terminal.warn(*(warning for warning in result["warnings"] if warning not in shown_warnings))
    captions = result["captions"]
    if captions:
        shown = list(captions.items())[:_MOST_SHOWN]
        terminal.answer_table(
            ["File", "Caption"], ((_short_name(file, result["folders"]), text) for file, text in shown)
        )
        folders = " and ".join(result["folders"])
        count = format_count(len(captions), "caption")
        terminal.answer(f"Wrote {count} in {folders}. Read and correct them before you train.")
    if result["kept"]:
        terminal.answer(
            f"{format_count(result['kept'], 'item')} already had a caption. To replace those, pass --overwrite."
        )
    terminal.answer_json(result)
    if result["finished"]:
        return ExitCode.DONE
    cause = _LIMITS.get(result["stop_reason"], "a signal")
    terminal.warn(f"Captioning was stopped by {cause}. To caption the rest, run the command again.")
    return ExitCode.UNFINISHED


@contextlib.contextmanager
def _stopping_as_by_ctrl_c() -> Iterator[None]:
    """Make a kill or a closed terminal cancel the request and delete its uploads too. No guard does that later."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as restore:
        for number in numbers:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
                signal.signal(number, signal.default_int_handler)
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _short_name(file: str, folders: list[str]) -> str:
    """Name a file from its dataset's folder on. With several of those, the name starts with that folder's."""
    path = Path(file)
    folder = next((folder for folder in map(Path, folders) if path.is_relative_to(folder)), path.parent)
    return str(path.relative_to(folder.parent if len(folders) > 1 else folder))


def _rows(offer: CaptionOffer) -> dict[str, str]:
    rows = {"Captions": f"{offer.count:,} to write"}
    if offer.replaced:
        rows["Captions"] += f", of which {offer.replaced:,} replace an existing one"
    rows["Runs on"] = offer.hardware
    rows["Output"] = ", ".join(map(str, offer.folders))
    if offer.quote and offer.max_cost_usd:
        rows["Quote"] = describe_quote(offer.quote)
        rows["Cap"] = format_usd(offer.max_cost_usd)
    return rows
