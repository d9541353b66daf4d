"""The command `caption`."""

from pathlib import Path

from lorapod.cli.flags import RequestFlags
from lorapod.cli.install import confirm_install
from lorapod.cli.request import build_request
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client
from lorapod.client.captioning.run import CaptionOffer
from lorapod.client.display import describe_quote
from lorapod.core.units import format_usd

_PHASE_LABELS = {
    "queued": "Waiting for a worker",
    "dataset": "Sending the pictures",
    "weights": "Downloading the caption model",
    "installing": "Installing the trainer",
    "captioning": "Writing captions",
}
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
    with terminal.spinner("Checking the dataset") as spinner:
        result = Client().caption(
            request,
            endpoint=endpoint,
            pod=pod,
            out=out,
            overwrite=overwrite or flags.caption == "all",
            confirm=confirm,
            on_phase=lambda phase: spinner.update(_PHASE_LABELS.get(phase, "Working")),
        )
    terminal.warn(*(warning for warning in result["warnings"] if warning not in shown_warnings))
    captions = result["captions"]
    if captions:
        shown = list(captions.items())[:_MOST_SHOWN]
        terminal.answer_table(["File", "Caption"], ((Path(file).name, text) for file, text in shown))
        folders = " and ".join(result["folders"])
        terminal.answer(f"Wrote {len(captions):,} caption(s) in {folders}. Read and correct them before you train.")
    if result["kept"]:
        terminal.answer(f"{result['kept']:,} item(s) already have a caption. To replace those, pass --overwrite.")
    terminal.answer_json(result)
    if result["finished"]:
        return ExitCode.DONE
    cause = _LIMITS.get(result["stop_reason"], "a signal")
    terminal.warn(f"Captioning was stopped by {cause}. To caption the rest, run the command again.")
    return ExitCode.UNFINISHED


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
