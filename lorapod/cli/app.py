"""The commands and their flags. Each imports its work only when it runs, so that help comes at once."""

import importlib
from typing import Annotated, Any

import typer
from typer import Option

import lorapod
from lorapod.cli.flags import Detach, Endpoint, Json, Logs, Name, Out, Pod, RequestFlags, Yes, text, with_request_flags

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _run(work: str, *arguments: Any, as_json: bool = False, **options: Any) -> None:
    from lorapod.cli.terminal import run_command

    module, function = work.split(".")
    command = getattr(importlib.import_module(f"lorapod.cli.commands.{module}"), function)
    raise typer.Exit(run_command(lambda terminal: command(terminal, *arguments, **options), as_json=as_json))


def _version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(lorapod.__version__)
        raise typer.Exit


@app.callback()
def _main(version: Annotated[bool, Option("--version", callback=_version, help="Show the version.")] = False) -> None:
    """Train a LoRA for FLUX.1, Wan or Qwen-Image: here, on a RunPod endpoint, or on a rented pod."""


@app.command()
@with_request_flags
def train(
    flags: RequestFlags,
    endpoint: Endpoint = None,
    pod: Pod = None,
    image: Annotated[str | None, text("IMAGE", "The pod's. Default LORAPOD_IMAGE.")] = None,
    out: Out = None,
    yes: Yes = False,
    detach: Detach = False,
    logs: Logs = False,
    as_json: Json = False,
) -> None:
    """Check a dataset, quote the job, train, and fetch the LoRA. Flags override the file."""
    where = {"endpoint": endpoint, "pod": pod, "out": out}
    _run("train.train", flags, where, image=image, yes=yes, detach=detach, logs=logs, as_json=as_json)


@app.command()
def console(
    host: Annotated[str, text("ADDRESS", "Default 127.0.0.1. Any other needs LORAPOD_CONSOLE_PASSWORD.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 7860,
) -> None:
    """Do all of this in a web browser."""
    _run("console.console", host=host, port=port)


@app.command()
def demo() -> None:
    """Teach a toy model on the CPU, in ./demo. Needs no GPU and no key."""
    _run("inspect.demo")


@app.command()
@with_request_flags
def inspect(flags: RequestFlags, as_json: Json = False) -> None:
    """Check a dataset, and show what would be trained."""
    _run("inspect.inspect", flags, as_json=as_json)


@app.command()
@with_request_flags
def plan(
    flags: RequestFlags,
    endpoint: Endpoint = None,
    pod: Pod = None,
    gpu: Annotated[str | None, text("GPU", "Plan for this card, which need not be here.")] = None,
    as_json: Json = False,
) -> None:
    """Show how a job would be fitted to its GPU, and its quote."""
    _run("inspect.plan", flags, endpoint=endpoint, pod=pod, gpu=gpu, as_json=as_json)


@app.command()
def models(as_json: Json = False) -> None:
    """List the models."""
    _run("inspect.models", as_json=as_json)


@app.command()
@with_request_flags
def doctor(
    flags: RequestFlags, endpoint: Endpoint = None, pod: Pod = None, out: Out = None, as_json: Json = False
) -> None:
    """Check keys, model access, store, GPU and disk, and say how to fix each."""
    _run("deploy.doctor", flags, {"endpoint": endpoint, "pod": pod, "out": out}, as_json=as_json)


@app.command()
def deploy(
    model: Annotated[str | None, text("KEY", "The model that its GPUs and disk must suit.")] = None,
    endpoint: Annotated[str | None, text("ID", "Update this one. Default: the one of that name.")] = None,
    name: Annotated[str | None, text("NAME", "Default lorapod-<model>.")] = None,
    image: Annotated[str | None, text("IMAGE", "Default LORAPOD_IMAGE.")] = None,
    registry: Annotated[str | None, text("ID", "RunPod's id of the login for a private image.")] = None,
    gpu: Annotated[str | None, text("GPU", "Pools or cards, as H100,A100. Default: the cheapest for the job.")] = None,
    gpu_count: Annotated[str | None, text("N", "Cards for each worker.")] = None,
    disk_gb: Annotated[str | None, text("GB", "The container's disk.")] = None,
    volume: Annotated[str | None, text("ID", "A network volume, mounted at /runpod-volume.")] = None,
    store: Annotated[
        str | None, text("URL", "Default LORAPOD_STORE, else the volume, else a private Hub repo.")
    ] = None,
    timeout_hours: Annotated[str | None, text("H", "Of one attempt. Default 12.")] = None,
    max_workers: Annotated[str | None, text("N", "Jobs at once. Default 1.")] = None,
    env: Annotated[list[str] | None, text("NAME=VALUE", "A worker's setting; may be repeated.")] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Create or update a serverless endpoint."""
    _run("deploy.deploy", **locals())


@app.command()
def jobs(as_json: Json = False) -> None:
    """List this computer's jobs, and each pod of ours, with what they have cost."""
    _run("jobs.jobs", as_json=as_json)


@app.command()
def watch(name: Name = None, out: Out = None, logs: Logs = False, as_json: Json = False) -> None:
    """Follow a job to its end, and fetch its LoRA. Ctrl-C leaves it running."""
    _run("train.watch", name, out=out, logs=logs, as_json=as_json)


@app.command()
def pull(name: Name = None, out: Out = None, as_json: Json = False) -> None:
    """Fetch a job's LoRA and report, or its newest save."""
    _run("jobs.pull", name, out=out, as_json=as_json)


@app.command()
def cancel(
    name: Name = None,
    force: Annotated[bool, Option("--force", help="Do not wait for a last save.")] = False,
    as_json: Json = False,
) -> None:
    """Make a job save and stop, and remove its pod."""
    _run("jobs.cancel", name, force=force, as_json=as_json)


@app.command()
def resume(
    name: Name = None,
    steps: Annotated[int | None, text("N", "A new total.")] = None,
    max_cost_usd: Annotated[float | None, text("USD", "A new cap, over all of the job.")] = None,
    yes: Yes = False,
    detach: Detach = False,
    logs: Logs = False,
    as_json: Json = False,
) -> None:
    """Go on with a job that has stopped or failed, or train a finished one further."""
    _run("train.resume", **locals())
