"""The commands that cost nothing: `inspect`, `plan`, `models` and `demo`."""

import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from lorapod.bootstrap import trainer
from lorapod.cli.dataset_table import print_dataset
from lorapod.cli.flags import RequestFlags
from lorapod.cli.install import confirm_install
from lorapod.cli.model_list import print_models
from lorapod.cli.request import build_request, set_nested
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client
from lorapod.client.display import describe_quote, offer_rows
from lorapod.client.sync import wait
from lorapod.config.metadata import metadata_of
from lorapod.config.request import Request, parse_request
from lorapod.core.errors import JobError
from lorapod.core.results import Result, sanitise_result, with_metadata
from lorapod.core.settings import LOCAL_JOB_ID, Settings
from lorapod.hardware.device import require_training_system
from lorapod.worker import actions, dry_run
from lorapod.worker.context import Context


def run_inspect(terminal: Terminal, flags: RequestFlags, save_to: Path | None) -> ExitCode:
    if not (flags.paths or flags.dataset_path or flags.assignments):
        raise JobError("dataset", "No dataset was given. Give a folder, an archive, a video or a link.")
    request = _completed(terminal, build_request(flags) | {"action": "inspect"})
    try:
        result = _run_action(terminal, functools.partial(dry_run.inspect, save_to=save_to), request)
    except JobError as error:
        if error.dataset_report and not terminal.as_json:
            print_dataset(terminal, _without_bad_files(error.dataset_report, error.files))
        raise
    if terminal.as_json:
        terminal.answer_json(result)
    else:
        print_dataset(terminal, result["dataset"])
    if save_to:
        terminal.info(f"The items are in {save_to}, as the model will see them.")
    return ExitCode.DONE


def _without_bad_files(report: dict[str, Any], bad_files: list[dict[str, str]]) -> dict[str, Any]:
    """Leave the bad files out of a report's skipped ones, since the error names them."""
    return report | {"skipped": [entry for entry in report["skipped"] if entry not in bad_files]}


def run_plan(
    terminal: Terminal, flags: RequestFlags, *, endpoint: str | None, pod: str | None, gpu: str | None
) -> ExitCode:
    request = build_request(flags)
    is_remote = endpoint is not None or pod is not None
    if is_remote and gpu:
        raise JobError("invalid_request", "--gpu cannot be used with --pod or --endpoint. Remove one of these flags.")

    result: Result
    if is_remote:
        offer = Client().quote(request, endpoint=endpoint, pod=pod)
        result = {"status": "success", "plan": offer.plan, "quote": offer.quote, "warnings": offer.warnings}
        result |= {"max_cost_usd": offer.max_cost_usd, "keys": offer.keys}
        rows = offer_rows(offer)
    else:
        if gpu:
            set_nested(request, ["params", "gpu"], gpu)
        try:
            result = _run_action(terminal, actions.plan, _completed(terminal, request | {"action": "plan"}))
        except JobError as error:
            if error.code != "gpu":
                raise
            raise error.followed_by("To quote a rented GPU, pass --pod auto.") from None
        rows = {"GPU": result["plan"].get("gpu") or "CPU", "Quote": describe_quote(result["quote"])}

    if terminal.as_json:
        terminal.answer_json(result)
    else:
        terminal.answer_rows(rows)
        for reason in result["plan"].get("reasons", []):
            terminal.answer(f"- {reason}")
        terminal.warn(*result["warnings"])
    return ExitCode.DONE


def run_models(terminal: Terminal) -> ExitCode:
    if terminal.as_json:
        terminal.answer_json(_run_action(terminal, actions.list_models, {"action": "list_models"}))
    else:
        print_models(terminal)
    return ExitCode.DONE


def run_demo(terminal: Terminal, *, yes: bool) -> ExitCode:
    from lorapod.demo.__main__ import main

    require_training_system()
    if not trainer.is_installed():
        terminal.info(trainer.install_notice())
        confirm_install(terminal, yes=yes)
    main()
    return ExitCode.DONE


def _completed(terminal: Terminal, request: dict[str, Any]) -> dict[str, Any]:
    """Give a request for a worker's action the defaults that `train` would give it."""
    request, warnings = Client().complete(request)
    terminal.warn(*warnings)
    return request


def _run_action(
    terminal: Terminal, action: Callable[[Request, Context], Coroutine[Any, Any, Result]], request: dict[str, Any]
) -> Result:
    """Run one of the worker's actions in this process, and return the result that a worker would send."""
    settings = Settings.from_env()
    worker_input = {key: value for key, value in request.items() if key != "runpod"}
    parsed_request = parse_request(worker_input, settings.forced_params)
    with terminal.spinner("Checking"):
        result = wait(action(parsed_request, Context(settings=settings, job_id=LOCAL_JOB_ID)))
    result = with_metadata(result, metadata_of(worker_input, terminal.redactor))
    return sanitise_result({"status": "success"} | result, terminal.redactor)
