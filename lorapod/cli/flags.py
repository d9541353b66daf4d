"""The flags that several commands share. Their values stay text here, because the request's schema checks them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def value_option(metavar: str, help_text: str, *names: str) -> Any:
    """Declare a flag that takes a value. Its help text states the default, if there is one."""
    return Option(*names, metavar=metavar, help=help_text, show_default=False)


JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON on stdout, and all other text on stderr.")]
YesFlag = Annotated[bool, Option("--yes", "-y", help="Ask no questions, even before spending money.")]
DetachFlag = Annotated[bool, Option("--detach", help="Exit once the job has started, and leave the job running.")]
LogsFlag = Annotated[bool, Option("--logs", help="Also show the job's log. A pod's log is always shown.")]
OutFlag = Annotated[Path | None, value_option("DIR", "Put the job's files in DIR/<name>/. Default: ./output.")]
EndpointFlag = Annotated[str | None, value_option("NAME", "Use the RunPod serverless endpoint with this name or id.")]
PodFlag = Annotated[
    str | None,
    value_option(
        "GPU",
        "Use a rented RunPod pod. Give one GPU, several choices such as H100,A100, or auto for the best cost and time.",
    ),
]
MetadataFlag = Annotated[
    str | None, value_option("JSON", "Your own data of up to 4 KB, which is returned with the status and the result.")
]
JobEndpointFlag = Annotated[
    str | None, value_option("NAME", "Find the job through this endpoint's store, whichever computer sent it.")
]
JobStoreFlag = Annotated[
    str | None, value_option("URL", "With --endpoint: the job's store. Default: $LORAPOD_STORE, or the endpoint's.")
]
JobNameArgument = Annotated[
    str | None, Argument(metavar="NAME", help="The job's name. Default: the latest job.", show_default=False)
]


@dataclasses.dataclass(frozen=True)
class RequestFlags:
    """The flags that describe a job. Most are named after their param."""

    paths: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATASET]... [REQUEST]",
            help="What to train on: a folder, an archive, a video or a link, or several. "
            "Or a YAML or JSON file with the job's settings: a request or a job file. Or both.",
            show_default=False,
        ),
    ] = None
    model: Annotated[
        str | None,
        value_option(
            "KEY", "The model to train. `lorapod models` lists them. Default: the endpoint's, or else $LORAPOD_MODEL."
        ),
    ] = None
    dataset_path: Annotated[
        list[str] | None,
        value_option("SOURCE", "The same as the DATASET argument. Each further one adds a dataset.", "--dataset"),
    ] = None
    trigger_word: Annotated[
        list[str] | None,
        value_option(
            "TEXT",
            "A rare word, such as ohwx, that you put in prompts to use the LoRA. "
            "Give one for all datasets, or one for each, in their order.",
        ),
    ] = None
    name: Annotated[
        str | None, value_option("NAME", "The job's name. The same name with the same settings resumes a job.")
    ] = None
    steps: Annotated[str | None, value_option("N", "The number of training steps.")] = None
    max_cost_usd: Annotated[
        str | None,
        value_option(
            "USD",
            "The spending cap in dollars. The job saves and stops before it costs this much. "
            "Default on RunPod: a generous cap, which is shown with the quote.",
        ),
    ] = None
    max_seconds: Annotated[
        str | None,
        value_option(
            "N", "The time limit in seconds for each attempt at the job. Training saves and stops before the limit."
        ),
    ] = None
    store: Annotated[
        str | None,
        value_option("URL", "Where checkpoints and results are kept: s3://bucket/prefix, hf://owner/repo or a folder."),
    ] = None
    allow_public_store: Annotated[
        bool,
        Option("--allow-public-store", help="Accept a store that anyone can read. Its report shows your images."),
    ] = False
    caption: Annotated[
        str | None,
        value_option(
            "MODE",
            "Where captions come from. 'files' uses only yours, 'missing' generates those that are missing, "
            "and 'all' generates every caption.",
        ),
    ] = None
    caption_for: Annotated[
        str | None, value_option("KIND", "What generated captions are for: a 'subject' (the default) or a 'style'.")
    ] = None
    default_caption: Annotated[
        list[str] | None,
        value_option("TEXT", "The caption for files that have none. Give one for all datasets, or one for each."),
    ] = None
    reg: Annotated[
        list[str] | None,
        value_option(
            "SOURCE",
            "Regularisation images, which show what should stay as it is, such as other people. Can be repeated.",
        ),
    ] = None
    reg_caption: Annotated[
        list[str] | None,
        value_option("TEXT", "The caption for --reg's files that have none, such as 'a photo of a woman'."),
    ] = None
    control_path: Annotated[
        list[str] | None,
        value_option(
            "SOURCE", "For edit models: the 'before' images. Up to 3 times, or once for each dataset.", "--control"
        ),
    ] = None
    mask_path: Annotated[
        list[str] | None,
        value_option(
            "SOURCE",
            "The masks, one for each image. The LoRA learns from their white areas. Give it once for each dataset.",
            "--mask",
        ),
    ] = None
    skip_bad_files: Annotated[
        bool, Option("--skip-bad-files", help="Skip files that cannot be read, instead of failing.")
    ] = False
    resolution: Annotated[
        str | None, value_option("PX", "The training resolution in pixels, or several, such as 512,1024.")
    ] = None
    num_frames: Annotated[
        str | None, value_option("N", "For video models: the number of frames to take from each clip.")
    ] = None
    batch_size: Annotated[str | None, value_option("N", "The number of images or clips in each step.")] = None
    learning_rate: Annotated[str | None, value_option("X", "The learning rate, such as 1e-4.")] = None
    from_lora: Annotated[
        list[str] | None,
        value_option(
            "SOURCE",
            "A LoRA to train further: a .safetensors file, a link or a Hugging Face file. The job takes its rank. "
            "For Wan 2.2, give the flag twice, with the high-noise file first.",
        ),
    ] = None
    network_type: Annotated[
        str | None,
        value_option("TYPE", "The kind of adapter: lora or lokr. A LoKr's file is smaller. Default: lora."),
    ] = None
    lora_rank: Annotated[
        str | None, value_option("N", "The LoRA's rank. A higher rank can learn more, and makes a larger file.")
    ] = None
    lora_alpha: Annotated[
        str | None,
        value_option("X", "The LoRA's alpha. Its effect is scaled by alpha / rank. Default: the same as the rank."),
    ] = None
    seed: Annotated[str | None, value_option("N", "The random seed. Default: 42.")] = None
    save_every: Annotated[str | None, value_option("N", "Save a checkpoint every N steps.")] = None
    sample_every: Annotated[str | None, value_option("N", "Generate previews every N steps.")] = None
    sample_prompts: Annotated[
        list[str] | None, value_option("TEXT", "A prompt for the previews. Can be repeated.", "--sample-prompt")
    ] = None
    validation: Annotated[
        bool,
        Option(
            "--validation",
            help="Keep some files out of training, and stop early once the LoRA only memorises the others.",
        ),
    ] = False
    model_path: Annotated[
        str | None,
        value_option("SOURCE", "Your own weights for the base model: a folder, a Hub repo, or a file's path or link."),
    ] = None
    low_noise_model_path: Annotated[
        str | None, value_option("SOURCE", "For Wan 2.2: the low-noise expert's file, beside --model-path's.")
    ] = None
    use_wandb: Annotated[
        bool, Option("--wandb", help="Send losses and previews to Weights & Biases, with the key in WANDB_API_KEY.")
    ] = False
    use_discord: Annotated[
        bool, Option("--discord", help="Send progress and a preview to the webhook in DISCORD_WEBHOOK_URL.")
    ] = False
    metadata: MetadataFlag = None
    assignments: Annotated[
        list[str] | None,
        value_option(
            "KEY=VALUE",
            "Set any other key of the request, such as config.train.optimizer=prodigy or runpod.cloud=community. "
            "Can be repeated.",
            "--set",
        ),
    ] = None


_LEADING_FLAGS = 7  # the first fields of such a class are the most used, so the help lists them first


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of its first argument, a dataclass, and pass it their values there."""
    first_parameter, *own_parameters = inspect.signature(command).parameters.values()
    flags_class = first_parameter.annotation
    request_parameters = list(inspect.signature(flags_class).parameters.values())

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        request_values = {parameter.name: values.pop(parameter.name) for parameter in request_parameters}
        command(flags_class(**request_values), **values)

    # Typer builds a command's flags from its signature and annotations.
    parameters = [*request_parameters[:_LEADING_FLAGS], *own_parameters, *request_parameters[_LEADING_FLAGS:]]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
