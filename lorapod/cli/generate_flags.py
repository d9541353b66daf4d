"""The flags of `generate`, and the request that they describe. The request's schema checks their values."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lorapod.cli.flags import MetadataFlag, value_option
from lorapod.cli.metadata_flag import parse_metadata
from lorapod.cli.number_lists import split_numbers
from lorapod.core.errors import JobError
from lorapod.core.hub_files import WEIGHT_SUFFIXES
from lorapod.core.validation import format_value

_OWN_STRENGTH = re.compile(r"(?P<source>.+)@(?P<strength>-?(?:\d+[.,]?\d*|\.\d+))", re.ASCII | re.DOTALL)
_JOB_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_MAX_LIKELY_SAMPLE_STEPS = 150  # A higher --steps was probably meant as --step, and would cost many times more.
_LIST_PARAMS = ("strength", "step", "seed")
_NO_PARAMS = ("loras", "prompts", "controls", "model", "steps", "no_distilled")


@dataclasses.dataclass(frozen=True)
class GenerateFlags:
    """Most of these are named after their param."""

    loras: Annotated[
        list[str] | None,
        Argument(
            metavar="[LORA]...",
            help="A job's name, or a LoRA's .safetensors file: a path, a link or owner/repo/file. Several are stacked. "
            "LORA@0.5 gives one its own strength. Default: the latest job, or with --model no LoRA.",
            show_default=False,
        ),
    ] = None
    prompts: Annotated[
        list[str] | None, value_option("TEXT", "A prompt, which is used as it is. Can be repeated.", "--prompt")
    ] = None
    strength: Annotated[
        list[str] | None,
        value_option("X", "The LoRA's strength, or several to compare, such as 0.6,0.8,1. Default: 1."),
    ] = None
    step: Annotated[
        list[str] | None,
        value_option(
            "N", "The job's save to use, or several to compare, such as 1000,1500. Default: the LoRA that `pull` gets."
        ),
    ] = None
    controls: Annotated[
        list[str] | None,
        value_option(
            "IMAGE", "The image to edit, or a clip's first frame: a path or a link. Up to 3 times.", "--control"
        ),
    ] = None
    seed: Annotated[list[str] | None, value_option("N", "The seed, or several, such as 1,2,3. Default: random.")] = None
    max_cost_usd: Annotated[
        str | None,
        value_option("USD", "The spending cap in dollars. Default on RunPod: a generous cap, shown with the quote."),
    ] = None
    width: Annotated[str | None, value_option("PX", "The width in pixels. Default: the model's.")] = None
    height: Annotated[str | None, value_option("PX", "The height in pixels. Default: the model's.")] = None
    num_frames: Annotated[str | None, value_option("N", "For video models: the number of frames in each clip.")] = None
    steps: Annotated[
        str | None, value_option("N", "The denoising steps of each picture. To choose a save, use --step.")
    ] = None
    sample_steps: Annotated[
        str | None, value_option("N", f"The same as --steps, and may be above {_MAX_LIKELY_SAMPLE_STEPS}.")
    ] = None
    guidance_scale: Annotated[
        str | None, value_option("X", "How closely the prompt is followed.", "--guidance-scale", "--guidance")
    ] = None
    neg: Annotated[
        str | None, value_option("TEXT", "What the pictures should not show.", "--neg", "--negative-prompt")
    ] = None
    model: Annotated[
        str | None, value_option("KEY", "The model. Default: the job's or the file's, or else $LORAPOD_MODEL.")
    ] = None
    model_path: Annotated[
        str | None, value_option("SOURCE", "Your own weights for the base model. Default: those of the job.")
    ] = None
    low_noise_model_path: Annotated[
        str | None, value_option("SOURCE", "For Wan 2.2: the low-noise expert's file, beside --model-path's.")
    ] = None
    no_distilled: Annotated[
        bool, Option("--no-distilled", help="Generate on the model that was trained, and not on its distilled sibling.")
    ] = False
    store: Annotated[
        str | None,
        value_option("URL", "The store of a job that this computer has no record of, and of a remote worker's files."),
    ] = None
    allow_public_store: Annotated[bool, Option("--allow-public-store", help="Accept a store that anyone can read.")] = (
        False
    )
    metadata: MetadataFlag = None


def build_generate_request(flags: GenerateFlags) -> dict[str, Any]:
    params: dict[str, Any] = {
        name: value
        for name, value in dataclasses.asdict(flags).items()
        if name not in _NO_PARAMS and value not in (None, False)
    }
    for name in _LIST_PARAMS:
        if name in params:
            params[name] = split_numbers(f"--{name}", params[name])
    if flags.steps is not None:
        params["sample_steps"] = _sample_steps(flags.steps, flags.sample_steps)
    if flags.metadata is not None:
        params["metadata"] = parse_metadata(flags.metadata)
    if flags.no_distilled:
        params["distilled"] = False
    if flags.loras:
        params["loras"] = [_parse_lora(text) for text in flags.loras]
    controls = _controls(flags.controls or [])
    params["prompts"] = [{"prompt": prompt} | controls for prompt in flags.prompts or []]
    return {"action": "generate", "model": flags.model, "params": params}


def require_lora_for_flags(flags: GenerateFlags, entries: list[dict[str, str]]) -> None:
    """Raise for a flag that needs a LoRA argument which the command lacks."""
    if flags.step and not any("name" in entry for entry in entries):
        raise JobError(
            "invalid_request",
            "--step chooses among a job's saves, so give a job's name. For denoising steps, pass --steps.",
        )
    if flags.strength and not entries:
        raise JobError("invalid_request", "--strength needs a LoRA. Give a job's name or a LoRA's file.")


def _parse_lora(text: str) -> dict[str, str]:
    match = _OWN_STRENGTH.fullmatch(text)
    entry = match.groupdict() if match and not os.path.lexists(text) else {"source": text}
    source = entry["source"]
    if _JOB_NAME.fullmatch(source) and not source.lower().endswith(WEIGHT_SUFFIXES):
        entry["name"] = entry.pop("source")
    elif os.path.isdir(source):  # noqa: PTH112 (never raises)
        folder = Path(source).absolute()
        raise JobError(
            "invalid_request",
            f"{source} is a folder. Give a .safetensors file in it. If it is a job's folder, you can also give "
            f"{folder.name} with --store {folder.parent}.",
        )
    elif " " in source and not (source.lower().endswith(WEIGHT_SUFFIXES) or "://" in source or os.path.lexists(source)):
        raise JobError(
            "invalid_request", f"{format_value(text)} is no job's name and no file. Put --prompt in front of a prompt."
        )
    if "," in entry.get("strength", ""):
        raise JobError(
            "invalid_request",
            f"{format_value(text)} has a comma after its @. Write one strength with a point, as in @0.8. To compare "
            "several, pass --strength.",
        )
    return entry


def _controls(sources: list[str]) -> dict[str, str]:
    keys = ("ctrl_img", "ctrl_img_2", "ctrl_img_3")
    if len(sources) > len(keys):
        raise JobError("invalid_request", f"--control is given {len(sources)} times. Give at most {len(keys)} images.")
    return dict(zip(keys, sources, strict=False))


def _sample_steps(steps: str, sample_steps: str | None) -> str:
    if sample_steps is not None:
        raise JobError("invalid_request", "--steps and --sample-steps are the same setting. Pass only one.")
    advice = "--steps is the number of denoising steps for each picture, such as 20."
    if "," in steps:
        raise JobError("invalid_request", f"{advice} To compare a job's saves, pass --step, with no s.")
    if re.fullmatch(r"\d{1,9}", steps.strip()) and int(steps) > _MAX_LIKELY_SAMPLE_STEPS:
        raise JobError(
            "invalid_request",
            f"{advice} For the save of step {int(steps)}, pass --step {int(steps)}. If you do want that many "
            f"denoising steps, pass --sample-steps {int(steps)}.",
        )
    return steps
