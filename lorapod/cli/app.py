"""The commands, with their flags and help texts.

Each command imports the code that does its work only when it runs, so that `--help` is quick.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Option

import lorapod
from lorapod.cli.flags import (
    DetachFlag,
    EndpointFlag,
    JobEndpointFlag,
    JobNameArgument,
    JobStoreFlag,
    JsonFlag,
    LogsFlag,
    OutFlag,
    PodFlag,
    RequestFlags,
    YesFlag,
    value_option,
    with_request_flags,
)
from lorapod.cli.generate_flags import GenerateFlags
from lorapod.cli.repeated_flags import StrictGroup

if TYPE_CHECKING:
    from lorapod.cli.terminal import ExitCode, Terminal

app = typer.Typer(
    cls=StrictGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _run(
    command: Callable[["Terminal"], "ExitCode"], *, as_json: bool = False, flags: RequestFlags | None = None
) -> NoReturn:
    from lorapod.cli.terminal import run_command
    from lorapod.client.arguments import is_request_file
    from lorapod.core import advice

    has_params = flags and (flags.assignments or any(map(is_request_file, flags.paths or [])))
    with advice.wording_for(advice.FLAGS_AND_PARAMS if has_params else advice.FLAGS):
        exit_code = run_command(command, as_json=as_json)
    raise typer.Exit(exit_code)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(lorapod.__version__)
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train a LoRA for an image, video or edit model on this computer, a RunPod endpoint or a rented pod."""


@app.command()
def init(
    runpod_key: Annotated[
        str | None, value_option("KEY", "Your RunPod key. RUNPOD_API_KEY also works, and stays out of process lists.")
    ] = None,
    hf_token: Annotated[str | None, value_option("TOKEN", "Your Hugging Face token. HF_TOKEN also works.")] = None,
    no_runpod: Annotated[bool, Option("--no-runpod", help="Skip RunPod, to train on your own GPU.")] = False,
    store: Annotated[
        str | None, value_option("URL", "Where LoRAs are kept. Default: a private Hugging Face repo.")
    ] = None,
    teach: Annotated[
        str | None, value_option("KIND", "Take the proposed model for this kind of LoRA: image, video or edit.")
    ] = None,
    model: Annotated[str | None, value_option("KEY", "The model to train. `lorapod models` lists them.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Ask nothing. Keep what is set, and take the defaults.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Set up your keys, a private store and a model. Start here.

    Run it again to see or change what is set.
    """
    from lorapod.cli.commands.init import InitFlags, run_init

    flags = InitFlags(
        runpod_key=runpod_key, hf_token=hf_token, no_runpod=no_runpod, store=store, teach=teach, model=model, yes=yes
    )
    _run(lambda terminal: run_init(terminal, flags), as_json=as_json)


@app.command()
@with_request_flags
def train(
    flags: RequestFlags,
    endpoint: EndpointFlag = None,
    pod: PodFlag = None,
    image: Annotated[str | None, value_option("IMAGE", "Your own image. Default: $LORAPOD_IMAGE, or stock.")] = None,
    webhook: Annotated[
        str | None, value_option("URL", "With --endpoint: an address that RunPod calls when a run of the job ends.")
    ] = None,
    out: OutFlag = None,
    yes: YesFlag = False,
    detach: DetachFlag = False,
    logs: LogsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a dataset, estimate the cost, train a LoRA and download it.

    Without --pod or --endpoint, the job runs on this computer. If it has no GPU for the job, you are offered a pod,
    which --yes does not accept. Flags override the values in the REQUEST file.
    """
    from lorapod.cli.commands.train import run_train

    _run(
        lambda terminal: run_train(
            terminal,
            flags,
            endpoint=endpoint,
            pod=pod,
            image=image,
            webhook=webhook,
            out=out,
            yes=yes,
            detach=detach,
            logs=logs,
        ),
        as_json=as_json,
        flags=flags,
    )


@app.command()
@with_request_flags
def generate(
    flags: GenerateFlags,
    endpoint: EndpointFlag = None,
    pod: PodFlag = None,
    out: Annotated[Path | None, value_option("DIR", "Put the files in a new folder in DIR. Default: ./output.")] = None,
    yes: YesFlag = False,
    logs: LogsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Try a LoRA: generate pictures, edits or clips, and compare strengths and saves.

    Without --pod or --endpoint, it runs on this computer. If that has no GPU for it, you are offered the job's endpoint
    or a pod, which --yes does not accept. Ctrl-C stops it, and keeps the pictures that are done.
    """
    from lorapod.cli.commands.generate import run_generate

    _run(
        lambda terminal: run_generate(terminal, flags, endpoint=endpoint, pod=pod, out=out, yes=yes, logs=logs),
        as_json=as_json,
    )


@app.command()
def console(
    host: Annotated[
        str,
        value_option(
            "ADDRESS",
            "The address to listen on. Default: 127.0.0.1, which only this computer can reach. "
            "For other addresses, set LORAPOD_CONSOLE_PASSWORD.",
        ),
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 7860,
) -> None:
    """Start the web console, to train from a browser."""
    from lorapod.cli.commands.console import run_console

    _run(lambda terminal: run_console(terminal, host=host, port=port))


@app.command()
def demo(yes: YesFlag = False) -> None:
    """Train a LoRA for a toy model, in ./demo. You need no GPU and no key."""
    from lorapod.cli.commands.inspect import run_demo

    _run(lambda terminal: run_demo(terminal, yes=yes))


@app.command()
@with_request_flags
def inspect(
    flags: RequestFlags,
    save: Annotated[
        Path | None, value_option("DIR", "Write each item to DIR as the model will see it, with its final caption.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a dataset, and show its files, sizes and captions."""
    from lorapod.cli.commands.inspect import run_inspect

    _run(lambda terminal: run_inspect(terminal, flags, save), as_json=as_json, flags=flags)


@app.command()
@with_request_flags
def caption(
    flags: RequestFlags,
    overwrite: Annotated[bool, Option("--overwrite", help="Also replace the captions that exist.")] = False,
    endpoint: EndpointFlag = None,
    pod: Annotated[str | None, Option(hidden=True)] = None,  # so that its refusal can name the fix
    out: Annotated[Path | None, value_option("DIR", "Write the captions to DIR. Default: beside the images.")] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a caption beside each image that has none, for you to review before training.

    Give --trigger-word, and for a style --caption-for style. Without --endpoint, it needs a GPU in this computer.
    It takes the flags of `train`, and ignores those that are not about the dataset or the limits.
    """
    from lorapod.cli.commands.caption import run_caption

    _run(
        lambda terminal: run_caption(
            terminal, flags, endpoint=endpoint, pod=pod, out=out, overwrite=overwrite, yes=yes
        ),
        as_json=as_json,
        flags=flags,
    )


@app.command()
@with_request_flags
def plan(
    flags: RequestFlags,
    endpoint: EndpointFlag = None,
    pod: PodFlag = None,
    gpu: Annotated[
        str | None, value_option("GPU", "Plan for this GPU, such as H100, even if you do not have one.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how a job would fit its GPU, and estimate its time and cost."""
    from lorapod.cli.commands.inspect import run_plan

    _run(lambda terminal: run_plan(terminal, flags, endpoint=endpoint, pod=pod, gpu=gpu), as_json=as_json, flags=flags)


@app.command()
def models(as_json: JsonFlag = False) -> None:
    """List the models, with what each is good for, its licence, VRAM and price."""
    from lorapod.cli.commands.inspect import run_models

    _run(run_models, as_json=as_json)


@app.command()
def schema() -> None:
    """Print the JSON Schema of every action's request, progress, result and failure."""
    import json

    from lorapod.formats.contract.json_schema import json_schema

    typer.echo(json.dumps(json_schema(), indent=1))


@app.command()
@with_request_flags
def doctor(
    flags: RequestFlags,
    endpoint: EndpointFlag = None,
    pod: PodFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Check your keys, model access, store, GPU and disk, and suggest fixes."""
    from lorapod.cli.commands.deploy import run_doctor

    _run(
        lambda terminal: run_doctor(terminal, flags, endpoint=endpoint, pod=pod, out=out), as_json=as_json, flags=flags
    )


@app.command()
def deploy(
    model: Annotated[
        str | None, value_option("KEY", "The model that you will train. It decides the default GPUs and disk size.")
    ] = None,
    endpoint: Annotated[
        str | None,
        value_option("NAME", "The name or id of the endpoint to update. Default: the one that --name names, if any."),
    ] = None,
    name: Annotated[str | None, value_option("NAME", "The endpoint's name. Default: lorapod-<model>.")] = None,
    image: Annotated[str | None, value_option("IMAGE", "Your own image. Default: $LORAPOD_IMAGE, or stock.")] = None,
    registry: Annotated[
        str | None, value_option("ID", "For a private image: the id of the registry login that you saved in RunPod.")
    ] = None,
    gpu: Annotated[
        str | None,
        value_option(
            "GPU", "The GPUs or RunPod GPU pools to use, such as H100,A100. Default: those on which a job costs least."
        ),
    ] = None,
    gpu_count: Annotated[str | None, value_option("N", "The number of GPUs for each worker.")] = None,
    disk_gb: Annotated[str | None, value_option("GB", "The size of each worker's disk.")] = None,
    volume: Annotated[str | None, value_option("ID", "A network volume to mount at /runpod-volume.")] = None,
    store: Annotated[
        str | None,
        value_option(
            "URL",
            "Where checkpoints and results are kept. "
            "Default: $LORAPOD_STORE, or else the network volume, or else a private Hugging Face repo.",
        ),
    ] = None,
    timeout_hours: Annotated[
        str | None, value_option("HOURS", "How long a worker may run a job at a time. Default: 12.")
    ] = None,
    max_workers: Annotated[str | None, value_option("N", "How many jobs may run at once. Default: 1.")] = None,
    env: Annotated[
        list[str] | None, value_option("NAME=VALUE", "An environment variable for the workers. Can be repeated.")
    ] = None,
    key: Annotated[
        list[str] | None,
        value_option(
            "NAME",
            "Copy this computer's HF_TOKEN, AWS_ACCESS_KEY_ID (with its secret), WANDB_API_KEY or DISCORD_WEBHOOK_URL "
            "to the endpoint. Can be repeated. Default: only the keys that the model and the store need, if the "
            "endpoint lacks them.",
        ),
    ] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Create or update a serverless endpoint on RunPod."""
    from lorapod.cli.commands.deploy import run_deploy

    options = {
        "model": model,
        "endpoint": endpoint,
        "name": name,
        "image": image,
        "registry": registry,
        "gpu_count": gpu_count,
        "disk_gb": disk_gb,
        "volume": volume,
        "store": store,
        "timeout_hours": timeout_hours,
        "max_workers": max_workers,
        "keys": key,
    }
    _run(lambda terminal: run_deploy(terminal, options, gpu=gpu, env=env or [], yes=yes), as_json=as_json)


@app.command()
def jobs(as_json: JsonFlag = False) -> None:
    """List your jobs and pods, with their state and cost.

    The list has the jobs that this computer started, and all pods that lorapod started on your RunPod account.
    """
    from lorapod.cli.commands.jobs import run_jobs

    _run(run_jobs, as_json=as_json)


@app.command()
def watch(
    name: JobNameArgument = None,
    endpoint: JobEndpointFlag = None,
    store: JobStoreFlag = None,
    out: OutFlag = None,
    logs: LogsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a job's progress, and download its LoRA when it ends.

    Ctrl-C stops watching, and leaves the job running.
    """
    from lorapod.cli.commands.train import run_watch

    _run(
        lambda terminal: run_watch(terminal, name, endpoint=endpoint, store=store, out=out, logs=logs), as_json=as_json
    )


@app.command()
def saves(
    name: JobNameArgument = None,
    endpoint: JobEndpointFlag = None,
    store: JobStoreFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the LoRAs that a job has saved, one for each step."""
    from lorapod.cli.commands.saves import run_saves

    _run(lambda terminal: run_saves(terminal, name, endpoint=endpoint, store=store), as_json=as_json)


@app.command()
def pull(
    name: JobNameArgument = None,
    step: Annotated[
        list[str] | None, value_option("N", "Download only the save of this step, or of several, such as 1000,1500.")
    ] = None,
    all_saves: Annotated[bool, Option("--all", help="Also download every save.")] = False,
    endpoint: JobEndpointFlag = None,
    store: JobStoreFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a job's LoRA and report, or its earlier saves.

    If the job has not finished, you get the LoRA that it saved last.
    """
    from lorapod.cli.commands.jobs import run_pull
    from lorapod.cli.commands.saves import run_pull_saves

    if step is None and not all_saves:
        _run(lambda terminal: run_pull(terminal, name, endpoint=endpoint, store=store, out=out), as_json=as_json)
    _run(
        lambda terminal: run_pull_saves(
            terminal, name, endpoint=endpoint, store=store, step_texts=step, all_saves=all_saves, out=out
        ),
        as_json=as_json,
    )


@app.command()
def publish(
    repo: Annotated[str, value_option("OWNER/NAME", "The Hugging Face repo. It is created if it does not exist.")],
    name: JobNameArgument = None,
    step: Annotated[str | None, value_option("N", "The save's step. Default: the LoRA that `pull` gets.")] = None,
    public: Annotated[bool, Option("--public", help="Let anyone download it. Default: a private repo.")] = False,
    replace: Annotated[bool, Option("--replace", help="Replace a different LoRA of the same name there.")] = False,
    no_previews: Annotated[bool, Option("--no-previews", help="Leave the previews off the model card.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Push a save to the Hugging Face Hub, with its model card.

    No training image and no caption is sent.
    """
    from lorapod.cli.commands.saves import run_publish

    _run(
        lambda terminal: run_publish(
            terminal, name, repo=repo, step_text=step, public=public, replace=replace, previews=not no_previews
        ),
        as_json=as_json,
    )


@app.command()
def cancel(
    name: JobNameArgument = None,
    force: Annotated[bool, Option("--force", help="Stop at once. Whatever is not in the store yet is lost.")] = False,
    endpoint: JobEndpointFlag = None,
    store: JobStoreFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Save a checkpoint, stop the job, and remove its pod if it has one."""
    from lorapod.cli.commands.jobs import run_cancel

    _run(lambda terminal: run_cancel(terminal, name, endpoint=endpoint, store=store, force=force), as_json=as_json)


@app.command()
def delete(
    name: Annotated[str, typer.Argument(help="The job's name or id.", show_default=False)],
    endpoint: Annotated[str | None, value_option("ID", "For a job that was started elsewhere: its endpoint.")] = None,
    store: Annotated[str | None, value_option("URL", "For a job that was started elsewhere: its store.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Stop a job, and delete its LoRAs and all its other files, in its store and on this computer."""
    from lorapod.cli.commands.delete import run_delete

    _run(lambda terminal: run_delete(terminal, name, endpoint=endpoint, store=store, yes=yes), as_json=as_json)


@app.command()
def resume(
    name: JobNameArgument = None,
    steps: Annotated[
        str | None, value_option("[+]N", "The new total number of steps. With a plus, as in +500, the steps to add.")
    ] = None,
    max_cost_usd: Annotated[
        float | None, value_option("USD", "The new spending cap in dollars, including what the job has already cost.")
    ] = None,
    endpoint: JobEndpointFlag = None,
    store: JobStoreFlag = None,
    yes: YesFlag = False,
    detach: DetachFlag = False,
    logs: LogsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Resume a stopped or failed job, or train a finished one further."""
    from lorapod.cli.commands.train import run_resume

    _run(
        lambda terminal: run_resume(
            terminal,
            name,
            endpoint=endpoint,
            store=store,
            steps=steps,
            max_cost_usd=max_cost_usd,
            yes=yes,
            detach=detach,
            logs=logs,
        ),
        as_json=as_json,
    )
