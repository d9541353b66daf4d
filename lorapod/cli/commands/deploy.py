"""`doctor` and `deploy`."""

import dataclasses
from typing import Any

from lorapod.cli.flags import RequestFlags
from lorapod.cli.request import request_of
from lorapod.cli.terminal import Exit, Terminal
from lorapod.client import Client
from lorapod.core.errors import JobError
from lorapod.core.units import dollars, duration

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


def doctor(terminal: Terminal, flags: RequestFlags, where: dict[str, Any]) -> Exit:
    with terminal.err.status("Checking"):
        checks = Client().check(request_of(flags), **where)
    is_well = all(check.state != "failed" for check in checks)
    terminal.answer({"status": "success", "ok": is_well, "checks": list(map(dataclasses.asdict, checks))})
    if not terminal.as_json:
        rows = ([terminal.text(check.state, _STYLES[check.state]), check.name, check.text] for check in checks)
        terminal.table(["", "Check", ""], rows)
    return Exit.DONE if is_well else Exit.FAILED


def deploy(terminal: Terminal, *, yes: bool, gpu: str | None, env: list[str] | None, **options: str | None) -> Exit:
    if any("=" not in pair[1:] for pair in env or []):
        raise JobError("invalid_request", "--env takes NAME=VALUE, such as LORAPOD_CACHE_GB=50.")
    client, settings = Client(), dict(pair.split("=", 1) for pair in env or [])
    with terminal.err.status("Asking RunPod"):
        deployment = client.plan_deployment(
            gpu=gpu and [name.strip() for name in gpu.split(",")], env=settings, **options
        )
    terminal.rows(_rows(deployment.summary))
    terminal.confirm(f"Update endpoint {deployment.existing}?" if deployment.existing else "Create it?", yes=yes)
    done = client.deploy(deployment)
    terminal.say(
        f"Endpoint {done['endpoint']} is {'created' if done['created'] else 'updated'}.", "green", is_answer=True
    )
    terminal.say(f"Still to do, at {done['console_url']}:", is_answer=True)
    for number, step in enumerate(done["todo"], 1):
        terminal.say(f"{number}. {step}", is_answer=True)
    terminal.say(
        f"Then: lorapod train --model {done['model']} --dataset ./photos --endpoint {done['endpoint']}", is_answer=True
    )
    terminal.answer(done)
    return Exit.DONE


def _rows(summary: dict[str, Any]) -> dict[str, str]:
    prices, workers = " to ".join(dict.fromkeys(map(dollars, summary["usd_per_hour"] or []))), summary["workers"]
    idle = f"{workers['min']} worker(s) always run" if workers["min"] else "nothing while idle"
    return {
        "Endpoint": summary["name"],
        "Image": summary["image"],
        "GPUs": f"{summary['gpu_count']} of {', '.join(summary['pools'])}, for up to {workers['max']} worker(s)",
        "Price": f"{prices or 'an unknown price'} an hour for each worker at work; {idle}",
        "Disk": f"{summary['disk_gb']} GB" + (f", and volume {summary['volume']}" if summary["volume"] else ""),
        "Store": summary["store"],
        "Timeout": duration(summary["timeout_seconds"]),
        "Settings": ", ".join(summary["env"]),
    }
