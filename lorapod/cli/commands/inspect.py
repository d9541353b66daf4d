"""`inspect`, `plan`, `models` and `demo`: what costs nothing."""

from collections.abc import Callable, Coroutine
from typing import Any

from lorapod.cli.flags import RequestFlags
from lorapod.cli.request import assign, request_of
from lorapod.cli.terminal import Exit, Terminal
from lorapod.client import Client
from lorapod.client.display import offer_rows, quote_in_words
from lorapod.client.sync import wait
from lorapod.config.request import Request, parse_request
from lorapod.core.errors import JobError
from lorapod.core.notices import NoticeKind, without_kind
from lorapod.core.results import publishable
from lorapod.core.settings import LOCAL_JOB_ID, Settings
from lorapod.worker import actions
from lorapod.worker.context import Context

_MOST_ROWS, _LONGEST_CAPTION = 50, 70


def inspect(terminal: Terminal, flags: RequestFlags) -> Exit:
    if not (flags.file or flags.dataset_path or flags.assignments):
        raise JobError("dataset", "There is no dataset: pass --dataset with a folder, an archive or a link.")
    report = _act(terminal, actions.inspect, "inspect", request_of(flags))["dataset"]
    if terminal.as_json:
        return Exit.DONE
    terminal.table(["File", "Size", "Caption"], map(_row, report["items"][:_MOST_ROWS]))
    more = f" (the first {_MOST_ROWS} are shown; --json has more)" if report["count"] > _MOST_ROWS else ""
    sizes = ", ".join(f"{each['width']}x{each['height']} ({each['count']})" for each in report["buckets"])
    terminal.rows({"Items": f"{report['count']:,}{more}", "Trained at": sizes}, is_answer=True)
    for each in report["skipped"][:_MOST_ROWS]:
        terminal.say(f"Skipped {each['file']}: {each['reason']}.", is_answer=True)
    warnings = report["warnings"]
    if len(report["skipped"]) <= _MOST_ROWS:  # each has been named above
        warnings = without_kind(warnings, NoticeKind.LEFT_OUT_FILES)
    terminal.warn(*warnings)
    return Exit.DONE


def plan(terminal: Terminal, flags: RequestFlags, *, endpoint: str | None, pod: str | None, gpu: str | None) -> Exit:
    request = request_of(flags)
    if endpoint is None and pod is None:
        if gpu:
            assign(request, ["params", "gpu"], gpu)
        result = _act(terminal, actions.plan, "plan", request)
        rows = {"GPU": result["plan"].get("gpu") or "CPU", "Quote": quote_in_words(result["quote"])}
    elif gpu:
        raise JobError(
            "invalid_request", "--gpu is for a card that is nowhere yet: leave it out, or --pod and --endpoint."
        )
    else:
        offer = Client().prepare(request, endpoint=endpoint, pod=pod)
        result, rows = {"plan": offer.plan, "quote": offer.quote, "warnings": offer.warnings}, offer_rows(offer)
        terminal.answer({"status": "success"} | result)
    if not terminal.as_json:
        terminal.rows(rows, is_answer=True)
        for reason in result["plan"].get("reasons", []):
            terminal.say(f"- {reason}", is_answer=True)
        terminal.warn(*result["warnings"])
    return Exit.DONE


def models(terminal: Terminal) -> Exit:
    details = _act(terminal, actions.list_models, "list_models", {})["details"]
    if not terminal.as_json:
        rows = ([key, each["kind"], each["licence"] + " (gated)" * each["gated"]] for key, each in details.items())
        terminal.table(["Model", "Kind", "Licence"], rows)
    return Exit.DONE


def demo(terminal: Terminal) -> Exit:
    from lorapod.demo.__main__ import main

    main()
    return Exit.DONE


def _act(
    terminal: Terminal,
    action: Callable[[Request, Context], Coroutine[Any, Any, dict[str, Any]]],
    name: str,
    request: dict[str, Any],
) -> dict[str, Any]:
    settings = Settings.from_env()
    parsed = parse_request(
        {k: v for k, v in request.items() if k != "runpod"} | {"action": name}, settings.forced_params
    )
    with terminal.err.status("Checking"):
        result = wait(action(parsed, Context(settings=settings, job_id=LOCAL_JOB_ID)))
    result = publishable({"status": "success"} | result, terminal.redactor)
    terminal.answer(result)
    return result


def _row(item: dict[str, Any]) -> list[str]:
    frames, caption = f", {item['frames']} frames" if item["kind"] == "video" else "", " ".join(item["caption"].split())
    short = caption if len(caption) <= _LONGEST_CAPTION else caption[: _LONGEST_CAPTION - 3] + "..."
    return [item["file"], f"{item['width']}x{item['height']}{frames}", short]
