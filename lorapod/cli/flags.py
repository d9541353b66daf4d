"""The flags that several commands share. Values stay text here, and the request's own schema checks them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def text(metavar: str, help_text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help_text, show_default=False)


Json = Annotated[bool, Option("--json", help="Print the result, and nothing else, on stdout.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before spending.")]
Detach = Annotated[bool, Option("--detach", help="Leave the job running, and return.")]
Logs = Annotated[bool, Option("--logs", help="Show the job's log too. A pod's always shows.")]
Out = Annotated[Path | None, text("DIR", "Files land in DIR/<name>/. Default ./output.")]
Endpoint = Annotated[str | None, text("ID", "Run on this serverless endpoint.")]
Pod = Annotated[str | None, text("GPU", "Rent a pod: a card, several as H100,A100, or auto.")]
Name = Annotated[str | None, Argument(metavar="NAME", help="A job's name. Default: the latest.", show_default=False)]


@dataclasses.dataclass(frozen=True)
class RequestFlags:
    file: Annotated[
        Path | None, Argument(metavar="REQUEST", help="A request or a job file, as YAML or JSON.", show_default=False)
    ] = None
    model: Annotated[str | None, text("KEY", "See `lorapod models`.")] = None
    dataset_path: Annotated[str | None, text("SOURCE", "A folder, an archive or a link.", "--dataset")] = None
    trigger_word: Annotated[str | None, text("TEXT", "The word that calls up what is learned.")] = None
    name: Annotated[str | None, text("NAME", "The same name again goes on with that job.")] = None
    steps: Annotated[str | None, text("N", "Training steps.")] = None
    max_cost_usd: Annotated[str | None, text("USD", "Save and stop before spending this.")] = None
    max_seconds: Annotated[str | None, text("N", "Save and stop before this, in each attempt.")] = None
    store: Annotated[str | None, text("URL", "s3://bucket/prefix, hf://owner/repo or a folder.")] = None
    caption: Annotated[str | None, text("MODE", "files, missing (write those that lack one) or all.")] = None
    default_caption: Annotated[str | None, text("TEXT", "For items that have none.")] = None
    control_path: Annotated[list[str] | None, text("SOURCE", "'Before' pictures; up to 3 times.", "--control")] = None
    mask_path: Annotated[str | None, text("SOURCE", "Masks, white where to learn.", "--mask")] = None
    skip_bad_files: Annotated[bool, Option("--skip-bad-files", help="Leave out what cannot be read.")] = False
    resolution: Annotated[str | None, text("PX", "One, or several as 512,1024.")] = None
    num_frames: Annotated[str | None, text("N", "Frames from each clip.")] = None
    batch_size: Annotated[str | None, text("N", "Items in a step.")] = None
    learning_rate: Annotated[str | None, text("X", "Such as 1e-4.")] = None
    lora_rank: Annotated[str | None, text("N", "The LoRA's size.")] = None
    lora_alpha: Annotated[str | None, text("X", "Default: the rank.")] = None
    seed: Annotated[str | None, text("N", "Default 42.")] = None
    save_every: Annotated[str | None, text("N", "Steps between saves.")] = None
    sample_every: Annotated[str | None, text("N", "Steps between previews.")] = None
    sample_prompts: Annotated[list[str] | None, text("TEXT", "A preview; may be repeated.", "--sample-prompt")] = None
    validation: Annotated[bool, Option("--validation", help="Hold some items out, and stop early.")] = False
    model_path: Annotated[str | None, text("SOURCE", "Weights in place of the stock ones.")] = None
    assignments: Annotated[
        list[str] | None,
        text("KEY=VALUE", "Any other key, as config.train.optimizer=prodigy or runpod.cloud=community.", "--set"),
    ] = None


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command all of them in place of its first parameter."""
    shared = inspect.signature(RequestFlags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(RequestFlags(**{name: values.pop(name) for name in shared}), **values)

    first, rest = list(shared.values())[:7], list(shared.values())[7:]  # the usual ones lead the help
    run.__signature__ = inspect.Signature([*first, *own, *rest])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared.values(), *own)}
    return run
