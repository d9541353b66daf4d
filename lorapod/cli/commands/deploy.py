"""The `doctor` and `deploy` commands, which get a computer or an endpoint ready for jobs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod.cli.flags import RequestFlags
from lorapod.cli.request import build_request
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client
from lorapod.client.credentials import describe_keys
from lorapod.core.errors import JobError
from lorapod.core.units import format_count, format_duration, format_usd

_CHECK_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


def run_doctor(
    terminal: Terminal, flags: RequestFlags, *, endpoint: str | None, pod: str | None, out: Path | None
) -> ExitCode:
    with terminal.spinner("Checking"):
        checks = Client().check(build_request(flags), endpoint=endpoint, pod=pod, out=out)
    is_ok = all(check.state != "failed" for check in checks)
    if terminal.as_json:
        checks_as_json = [dataclasses.asdict(check) for check in checks]
        terminal.answer_json({"status": "success", "ok": is_ok, "checks": checks_as_json})
    else:
        rows = [
            [terminal.safe_text(check.state, _CHECK_STYLES[check.state]), check.name, check.text] for check in checks
        ]
        terminal.answer_table(["Result", "Check", "Details"], rows)
    return ExitCode.DONE if is_ok else ExitCode.FAILED


def run_deploy(
    terminal: Terminal, options: Mapping[str, object], *, gpu: str | None, env: list[str], yes: bool
) -> ExitCode:
    """Create or update an endpoint. `options` holds the flags that go to `Client.plan_deployment` as they are."""
    variables = _parse_variables(env)
    gpus = gpu and [name.strip() for name in gpu.split(",")]
    client = Client()
    with terminal.spinner("Planning the endpoint"):
        deployment = client.plan_deployment(gpu=gpus, env=variables, **options)
    terminal.info_rows(_summary_rows(deployment.summary))
    if deployment.summary["image_advice"]:
        terminal.info(deployment.summary["image_advice"])
    if not yes:
        terminal.confirm(f"Update endpoint {deployment.existing}?" if deployment.existing else "Create this endpoint?")

    with terminal.spinner("Deploying"):
        result = client.deploy(deployment)
    endpoint_id = result["endpoint"]
    verb = "created" if result["created"] else "updated"
    terminal.answer(f"Endpoint {endpoint_id} was {verb}.", "green")
    terminal.answer(f"Finish the setup at {result['console_url']}:")
    for number, step in enumerate(result["todo"], 1):
        terminal.answer(f"{number}. {step}")
    command = f"lorapod train ./photos --endpoint {endpoint_id}"
    terminal.answer(f"Then start a job with: {command}")
    terminal.answer_json(result)
    return ExitCode.DONE


def _parse_variables(assignments: list[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for assignment in assignments:
        name, equals_sign, value = assignment.partition("=")
        if not (name and equals_sign):
            raise JobError("invalid_request", "--env takes NAME=VALUE, such as LORAPOD_CACHE_GB=50.")
        if variables.setdefault(name, value) != value:
            raise JobError("invalid_request", f"--env gives {name} twice, with different values. Keep only one.")
    return variables


def _summary_rows(summary: dict[str, Any]) -> dict[str, str]:
    workers = summary["workers"]
    distinct_prices = dict.fromkeys(format_usd(price) for price in summary["usd_per_hour"] or [])
    price_range = " to ".join(distinct_prices) or "an unknown price"
    idle_cost = "no cost while idle"
    if workers["min"]:
        idle_cost = f"{format_count(workers['min'], 'worker')} kept running even while idle"
    disk = f"{summary['disk_gb']} GB"
    if summary["volume"]:
        disk += f", and network volume {summary['volume']}"
    return {
        "Endpoint": summary["name"],
        "Image": summary["image"],
        "Workers": f"up to {workers['max']}",
        "GPUs": f"{summary['gpu_count']} for each worker, from {', '.join(summary['pools'])}",
        "Price": f"{price_range} an hour for each busy worker, with {idle_cost}",
        "Disk": disk,
        "Store": summary["store"],
        "Timeout": format_duration(summary["timeout_seconds"]),
        "Keys": describe_keys(summary["keys"]),
        "Variables": ", ".join(summary["env"]),
    }
