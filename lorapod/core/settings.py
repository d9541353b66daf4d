"""The settings of a worker or a client, read from environment variables into one typed object."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetLimits
from lorapod.core.typed_values import two_meanings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the presets and the trainer inside the package. A checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
PARAM_PREFIX = "LORAPOD_PARAM_"
DEPLOYED_MODEL_VARIABLE = "LORAPOD_DEPLOYED_FOR"  # It holds the model's key, and marks an endpoint as lorapod's.
DEFAULT_CAPTION_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
LOCAL_JOB_ID = "local_test"  # the id that the RunPod SDK gives every job that did not come from a queue
SCORE_MODEL = "facebook/dinov2-small"
_DEFAULT_POLL_SECONDS = 3.0


def absolute_path(path: str | Path) -> Path:
    """Expand "~" and make the path absolute, without resolving symlinks."""
    # Not Path.expanduser, which raises on a name such as "~photos".
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def hf_home() -> Path:
    """Return huggingface_hub's home folder, without the cost of importing the library."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute_path(os.environ.get("HF_HOME") or Path(cache, "huggingface"))


def home_folder() -> Path:
    """Return the client's own folder. It holds a .env file, so it is needed before the other settings are read."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return absolute_path(os.environ.get("LORAPOD_HOME") or Path(state, "lorapod"))


def runpod_api_url() -> str:
    """Return the base URL of RunPod's REST API. A pod needs it to remove itself even if another setting is invalid."""
    url = os.environ.get("LORAPOD_RUNPOD_API_URL") or "https://api.runpod.io/v2"
    return url.rstrip("/")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that were in force when `from_env` was called.

    Keys and passwords are not among them. They are read where they are used, so they cannot leak through this
    object, and a key that is entered in the console applies at once.
    """

    # Folders
    volume: Path  # LORAPOD_VOLUME: where the network volume is mounted
    workspace: Path  # LORAPOD_WORKSPACE: holds the default dataset and output folders, and lorapod's scratch files
    ai_toolkit_dir: Path  # AI_TOOLKIT_DIR: the folder of the trainer's run.py
    hf_home: Path  # HF_HOME
    hub_cache: Path  # HF_HUB_CACHE
    cache_bytes: int  # LORAPOD_CACHE_GB: the size limit of the encoder cache

    # What a request may do
    limits: DatasetLimits
    allowed_roots: tuple[Path, ...]  # LORAPOD_ALLOWED_ROOTS, with symlinks resolved. Empty allows every path
    allow_private_urls: bool  # LORAPOD_ALLOW_PRIVATE_URLS: whether a request may reach private network addresses
    forced_params: Mapping[str, str]  # LORAPOD_PARAM_<KEY>: params that override those of every request

    # How a worker runs jobs
    cache_repo: str  # LORAPOD_CACHE_REPO: the Hub repo that holds several models in subfolders
    caption_model: str  # LORAPOD_CAPTION_MODEL: the model that writes missing captions
    score_model: str | None  # LORAPOD_SCORE_MODEL: the image encoder that scores previews. None if it is "off"
    store: str | None  # LORAPOD_STORE: the default for params.store
    max_seconds: float | None  # LORAPOD_MAX_SECONDS: the default for params.max_seconds
    usd_per_hour: float | None  # LORAPOD_USD_PER_HOUR: this worker's price, instead of asking RunPod
    upload_seconds: float  # LORAPOD_UPLOAD_SECONDS: the time between two checkpoint uploads to S3 or the Hub
    retry_seconds: float  # LORAPOD_RETRY_SECONDS: how long a failing call to a store or to RunPod is retried
    max_unstored_seconds: float  # LORAPOD_MAX_UNSTORED_SECONDS: how long a job trains while its store takes nothing
    disk_is_persistent: bool  # LORAPOD_DISK_IS_PERSISTENT: whether a deployed worker's own disk outlives the worker
    stall_seconds: float  # LORAPOD_STALL_SECONDS: how long an idle download or trainer may make no progress
    keep_job_files: bool = False  # LORAPOD_KEEP_JOB_FILES: whether a deployed worker caches its jobs' files
    standby: bool  # LORAPOD_STANDBY: whether the next trainer waits, already imported, between jobs

    # The client
    home: Path = field(default_factory=home_folder)  # LORAPOD_HOME: where the client remembers its jobs
    image: str | None = None  # LORAPOD_IMAGE: the container image for new pods and endpoints
    model: str | None = None  # LORAPOD_MODEL: the model of a job that names none
    poll_seconds: float = _DEFAULT_POLL_SECONDS  # LORAPOD_POLL_SECONDS: the time between two looks at a job

    # RunPod's APIs. None means RunPod's usual address.
    runpod_api_url: str  # LORAPOD_RUNPOD_API_URL: the REST API
    runpod_queue_url: str | None = None  # RUNPOD_ENDPOINT_BASE_URL: the API of the endpoints' job queues
    runpod_s3_url: str | None = None  # LORAPOD_RUNPOD_S3_URL: the S3 API of network volumes

    # Set by RunPod on its own machines
    # RUNPOD_ENDPOINT_ID would prove nothing, because programs that call an endpoint often set it too.
    serverless: bool  # RUNPOD_WEBHOOK_GET_JOB: whether this is a serverless worker
    pod_id: str | None = None  # RUNPOD_POD_ID: a serverless worker has one too
    billed_gpus: str = "1"  # RUNPOD_GPU_COUNT, unparsed: a bad value must fail only the price look-up

    @classmethod
    def from_env(cls, others: Mapping[str, str] | None = None) -> "Settings":
        """Read the environment, with `others` laid over it. An empty variable counts as unset."""
        variables = {**os.environ, **(others or {})}
        env = {name: value for name, value in variables.items() if value}
        workspace = absolute_path(env.get("LORAPOD_WORKSPACE") or _default_workspace())
        # huggingface_hub still reads the second, older name, and downloads must be found where it puts them.
        hub_cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or hf_home() / "hub"
        takes_queue_jobs = "RUNPOD_WEBHOOK_GET_JOB" in env
        score_model = env.get("LORAPOD_SCORE_MODEL", SCORE_MODEL)
        usd_per_hour = None
        if "LORAPOD_USD_PER_HOUR" in env:
            usd_per_hour = _read_number(env, "LORAPOD_USD_PER_HOUR", 0)
        return cls(
            volume=absolute_path(env.get("LORAPOD_VOLUME", "/runpod-volume")),
            workspace=workspace,
            ai_toolkit_dir=absolute_path(env.get("AI_TOOLKIT_DIR") or BUNDLED / "ai-toolkit"),
            hf_home=hf_home(),
            hub_cache=absolute_path(hub_cache),
            cache_bytes=round(_read_number(env, "LORAPOD_CACHE_GB", 20) * 1e9),
            limits=_read_limits(env),
            allowed_roots=_read_allowed_roots(env, workspace),
            allow_private_urls=env.get("LORAPOD_ALLOW_PRIVATE_URLS") == "1",
            forced_params=read_forced_params(env),
            cache_repo=env.get("LORAPOD_CACHE_REPO", "Aloukik21/trainer"),
            caption_model=env.get("LORAPOD_CAPTION_MODEL", DEFAULT_CAPTION_MODEL),
            score_model=None if score_model.lower() == "off" else score_model,
            store=env.get("LORAPOD_STORE"),
            max_seconds=_read_number(env, "LORAPOD_MAX_SECONDS", 0) or None,
            usd_per_hour=usd_per_hour,
            upload_seconds=_read_number(env, "LORAPOD_UPLOAD_SECONDS", 300),
            retry_seconds=_read_number(env, "LORAPOD_RETRY_SECONDS", 120),
            max_unstored_seconds=_read_number(env, "LORAPOD_MAX_UNSTORED_SECONDS", 600),
            disk_is_persistent=env.get("LORAPOD_DISK_IS_PERSISTENT") == "1",
            stall_seconds=_read_number(env, "LORAPOD_STALL_SECONDS", 600),
            keep_job_files=env.get("LORAPOD_KEEP_JOB_FILES") == "1",
            standby=bool(_read_number(env, "LORAPOD_STANDBY", default=takes_queue_jobs)),
            home=home_folder(),
            image=env.get("LORAPOD_IMAGE"),
            model=env.get("LORAPOD_MODEL"),
            poll_seconds=_read_poll_seconds(env),
            runpod_api_url=runpod_api_url(),
            runpod_queue_url=env.get("RUNPOD_ENDPOINT_BASE_URL"),
            runpod_s3_url=env.get("LORAPOD_RUNPOD_S3_URL"),
            serverless=takes_queue_jobs,
            pod_id=env.get("RUNPOD_POD_ID"),
            billed_gpus=env.get("RUNPOD_GPU_COUNT", "1"),
        )

    @property
    def volume_cache(self) -> Path:
        """The Hugging Face cache on the network volume."""
        return self.volume / "huggingface-cache" / "hub"

    @property
    def state_dir(self) -> Path:
        """The one folder in the workspace that belongs to lorapod and not to the user."""
        return self.workspace / ".lorapod"

    @property
    def forgets_jobs(self) -> bool:
        """Whether a request's files leave this machine when it ends. No later deletion can be aimed at a worker."""
        return self.serverless and not self.keep_job_files

    @property
    def uses_builtin_trainer(self) -> bool:
        """Whether `ai_toolkit_dir` holds lorapod's trainer, and not a checkout of ostris/ai-toolkit."""
        return (self.ai_toolkit_dir / "lorapod_trainer").is_dir()


def read_forced_params(env: Mapping[str, str]) -> dict[str, str]:
    """Return the params that the LORAPOD_PARAM_<KEY> variables in `env` force, by param name."""
    return {
        name.removeprefix(PARAM_PREFIX).lower(): value for name, value in env.items() if name.startswith(PARAM_PREFIX)
    }


def _default_workspace() -> Path:
    pod_workspace = Path("/workspace")
    # On Windows this path is not absolute. It would be C:\workspace, which belongs to other programs.
    if pod_workspace.is_absolute() and pod_workspace.is_dir() and os.access(pod_workspace, os.W_OK):
        return pod_workspace
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "lorapod")


def _read_allowed_roots(env: Mapping[str, str], workspace: Path) -> tuple[Path, ...]:
    """Return the listed folders and the default dataset and output folders, or nothing if none is listed."""
    entries = env.get("LORAPOD_ALLOWED_ROOTS", "").split(os.pathsep)
    roots = [absolute_path(entry).resolve() for entry in entries if entry]
    if not roots:
        return ()
    return (*roots, workspace.resolve() / "dataset", workspace.resolve() / "output")


def _read_limits(env: Mapping[str, str]) -> DatasetLimits:
    return DatasetLimits(
        dataset_bytes=round(_read_number(env, "LORAPOD_MAX_DATASET_GB", 100) * 1e9),
        files=round(_read_number(env, "LORAPOD_MAX_FILES", 200_000)),
        pixels=round(_read_number(env, "LORAPOD_MAX_MEGAPIXELS", 250) * 1e6),
        caption_bytes=round(_read_number(env, "LORAPOD_MAX_CAPTION_KB", 64) * 1024),
    )


def _read_poll_seconds(env: Mapping[str, str]) -> float:
    if "LORAPOD_POLL_SECONDS" not in env:
        return _DEFAULT_POLL_SECONDS
    seconds = _float_or_nan(env["LORAPOD_POLL_SECONDS"])
    if not 0 < seconds <= 60:
        raise JobError("invalid_request", "LORAPOD_POLL_SECONDS must be a number above 0 and at most 60.")
    return seconds


def _read_number(env: Mapping[str, str], name: str, default: float) -> float:
    if name not in env:
        return default
    advice = two_meanings(env[name]) if name.endswith(("_SECONDS", "_FILES", "_KB")) else None
    if advice:
        raise JobError("invalid_request", f"The worker's {name} is {env[name]}. {advice}")
    value = _float_or_nan(env[name])
    if not 0 <= value < 1e15:
        raise JobError("invalid_request", f"The worker's {name} must be a number of 0 or more, not {env[name]!r}.")
    return value


def _float_or_nan(text: str) -> float:
    """Parse a number. Other text becomes NaN, which fails every range check."""
    try:
        return float(text)
    except ValueError:
        return math.nan
