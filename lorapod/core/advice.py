"""Advice whose wording depends on the interface: it names a flag or a param, or else a label in the console."""

import contextlib
import enum
import os
from collections.abc import Iterator

# The console and the command line set this variable, so that the processes that they start also use their wording.
INTERFACE_VARIABLE = "LORAPOD_INTERFACE"
CONSOLE = "console"
FLAGS = "flags"  # a command line whose values all come from their own flags
FLAGS_AND_PARAMS = "flags_and_params"  # one that also has a request file or --set

_PARAMS_WITH_OWN_FLAG = (
    "low_noise_model_path",
    *("model", "name", "steps", "max_cost_usd", "max_seconds", "store", "allow_public_store", "model_path", "gpu"),
    *("trigger_word", "caption", "default_caption", "skip_bad_files", "resolution", "num_frames", "batch_size"),
    *("learning_rate", "lora_rank", "lora_alpha", "seed", "save_every", "sample_every", "validation"),
    "caption_for",
    "network_type",
    "from_lora",
    "metadata",
)
FLAG_BY_PARAM = {param: "--" + param.replace("_", "-") for param in _PARAMS_WITH_OWN_FLAG} | {
    "dataset_path": "--dataset",
    "control_path": "--control",
    "mask_path": "--mask",
    "sample_prompts": "--sample-prompt",
    "use_discord": "--discord",
}
# The params that only `generate` has.
_GENERATE_PARAMS = ("step", "strength", "width", "height", "fps", "sample_steps", "guidance_scale", "neg", "distilled")
FLAG_BY_GENERATE_PARAM = {param: "--" + param.replace("_", "-") for param in _GENERATE_PARAMS} | {
    "prompts": "--prompt",
    "loras": "the LORA argument",
    "ctrl_img": "--control",
}
# The labels of the console's fields.
LABEL_BY_PARAM = {
    "model": "Model",
    "trigger_word": "Trigger word",
    "steps": "Steps",
    "max_cost_usd": "Spending cap",
    "store": "Store",
    "name": "Name",
    "resolution": "Resolution",
    "num_frames": "Frames from each clip",
    "lora_rank": "Rank",
    "learning_rate": "Learning rate",
    "batch_size": "Batch size",
    "seed": "Seed",
    "sample_prompts": "Preview prompts",
    "from_lora": "Start from a LoRA",
    "validation": "Stop early",
    "network_type": "Train a LoKr",
    "caption": "Write missing captions",
    "skip_bad_files": "Leave out damaged files",
    "runpod.gpu": "GPU",
    "runpod.image": "Docker image",
    "prompts": "Prompts",
    "strength": "Strength",
    "step": "Save",
    "width": "Width",
    "height": "Height",
    "repo": "Repository",
}
OTHER_PARAMS = "Other params"  # the label of the field that takes every other param
# What the console calls the params that it fills in from the user's files.
_FILES_BY_PARAM = {
    "dataset_path": "the dataset",
    "control_path": "the set of 'before' pictures",
    "mask_path": "the set of masks",
    "loras": "the LoRA",
    "ctrl_img": "picture",
}


@contextlib.contextmanager
def wording_for(interface: str) -> Iterator[None]:
    """Word the messages for that interface while the block runs."""
    earlier = os.environ.get(INTERFACE_VARIABLE)
    os.environ[INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        os.environ.pop(INTERFACE_VARIABLE, None)
        if earlier is not None:
            os.environ[INTERFACE_VARIABLE] = earlier


def option_name(key: str, flag: str | None) -> str:
    """Name a value as the user gives it: by its flag on the command line, its label in the console, or its key."""
    interface = os.environ.get(INTERFACE_VARIABLE)
    if interface == CONSOLE:
        return _console_name(key)
    if flag and interface == FLAGS:
        return flag
    if flag and interface == FLAGS_AND_PARAMS:
        return f"{key} ({flag})"
    return key


def param_name(key: str) -> str:
    """Name a request's param as the user gives it. `key` is its name in JSON, such as steps or params.steps."""
    param = key.removeprefix("params.")
    return option_name(key, FLAG_BY_PARAM.get(param) or FLAG_BY_GENERATE_PARAM.get(param))


def param_with_flag(param: str) -> str:
    """Name a param in a warning that a remote worker repeats. The command line shows equal warnings only once."""
    if os.environ.get(INTERFACE_VARIABLE) == CONSOLE:
        return _console_name(param)
    return f"{param} ({FLAG_BY_PARAM[param]})"


def key_or_label(key: str) -> str:
    """Name a param by its label in the console, and by its key elsewhere, as a remote worker does."""
    return _console_name(key) if os.environ.get(INTERFACE_VARIABLE) == CONSOLE else key


def _console_name(key: str) -> str:
    """Name the console's field for a key such as params.steps, params.sample_prompts[0].seed or runpod.cloud."""
    path = key.removeprefix("params.")
    param = path.partition("[")[0]
    if param in LABEL_BY_PARAM:
        return f'"{LABEL_BY_PARAM[param]}"'
    if param in _FILES_BY_PARAM:
        return _FILES_BY_PARAM[param]
    if key.startswith(("params.", "runpod.")) or param in FLAG_BY_PARAM:
        return f'{path} in "{OTHER_PARAMS}"'
    return key


class Advice(enum.Enum):
    """A phrase for a message's f-string. Each member holds the usual wording, then the console's."""

    RENT_A_GPU = ("pass --pod auto or --endpoint ID", "choose a pod or an endpoint in Settings")
    CHOOSE_ANY_GPU = ("pass --pod auto", "set GPU to auto")
    NAME_MORE_GPUS = ("name more GPUs, as in --pod H100,A100", "name more GPUs, as in H100,A100")
    GIVE_A_STORE = ("pass --store", "enter a store in Settings,")
    SAVE_THE_KEY = ("run `lorapod init` or put it in .env", "enter it on the Keys page")
    RUNPOD_KEY = ("RUNPOD_API_KEY", "the RunPod key")
    RUNPOD_KEY_IS = ("RUNPOD_API_KEY is", "The RunPod key is")
    HUB_TOKEN = ("HF_TOKEN", "the Hugging Face token")
    HUB_TOKEN_IS = ("HF_TOKEN is", "The Hugging Face token is")
    DISK = ("{folder}", "The disk for {content}")  # for str.format
    MOVE_THE_FOLDER = (
        "Choose another folder with --out (for results) or HF_HOME (for models)",
        "Start the console with another LORAPOD_HOME (for results) or HF_HOME (for models)",
    )
    WRITE_CAPTIONS = (
        'set caption to "missing" (--caption missing) to generate them',
        'tick "Write missing captions" on the Data page',
    )
    CAPTION_ELSEWHERE = (
        "To caption on a rented GPU, create an endpoint with `lorapod deploy`, and pass --endpoint.",
        'Enter an endpoint, which `lorapod deploy` creates. Or tick "Write missing captions" to have the job write '
        'them, and correct them afterwards with "Use as a start" in History.',
    )
    GIVE_A_TRIGGER_WORD = (
        "Set trigger_word (--trigger-word) to a rare word such as ohwx",
        "Enter a trigger word in Settings",
    )
    SKIP_BAD_FILES = (
        "set skip_bad_files (--skip-bad-files) to leave them out",
        'tick "Leave out damaged files" on the Data page',
    )
    RENT_A_POD = ("rent a pod with --pod auto", "run on a rented pod")
    USE_A_POD = ("pass --pod auto", "run on a rented pod")
    CREATE_AN_ENDPOINT = ("create an endpoint with `lorapod deploy`", "run on a rented pod")
    CHOOSE_ANOTHER_FOLDER = ("Choose another folder with --out", "Check that folder's permissions")
    START_A_JOB = ("Start one with `lorapod train`", "Start one on the Start page")
    LIST_THE_JOBS = ("`lorapod jobs` lists your jobs", "History lists your jobs")
    ALLOW_A_PUBLIC_STORE = (
        "set allow_public_store (--allow-public-store)",
        f'put allow_public_store: true in "{OTHER_PARAMS}"',
    )
    PULL_THE_JOB = ("run `lorapod pull {name}`", "open {name} in History")  # for str.format
    GIVE_THE_FOLDER = ("give the folder that contains it", "put it in a zip")
    CONTROL_PICTURE = ("control image", "'before' image")
    PUBLISH_IN_PUBLIC = ("pass {option}", 'tick "Make it public"')  # for str.format
    PUBLISH_OVER_ANOTHER = ("pass {option}", 'tick "Replace a LoRA of the same file name"')  # for str.format

    def __str__(self) -> str:
        usual, in_console = self.value
        if os.environ.get(INTERFACE_VARIABLE) == CONSOLE:
            return in_console
        return usual
