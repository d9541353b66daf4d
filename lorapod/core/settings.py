"""The operator's settings, read from the environment into one typed object."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.limits import Limits

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the presets and the trainer inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
PARAM_PREFIX = "LORAPOD_PARAM_"
LOCAL_JOB_ID = "local_test"  # what the SDK calls every job that did not come from a queue


@dataclass(frozen=True, kw_only=True)
class Settings:
    volume: Path
    workspace: Path
    cache_repo: str
    ai_toolkit_dir: Path
    hf_home: Path
    hub_cache: Path
    usd_per_hour: float | None
    caption_model: str
    limits: Limits
    cache_bytes: int
    allowed_roots: tuple[Path, ...]  # real paths; none means no limit
    allow_private_urls: bool
    forced_params: Mapping[str, str]
    store: str | None
    max_seconds: float | None
    upload_seconds: float  # between two checkpoints for S3 or the Hub
    retry_seconds: float
    runpod_api_url: str
    serverless: bool
    standby: bool  # keep the next trainer imported between jobs

    @classmethod
    def from_env(cls, others: Mapping[str, str] | None = None) -> "Settings":
        env = {name: value for name, value in {**os.environ, **(others or {})}.items() if value}
        home = hf_home()
        hub_cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or home / "hub"
        workspace = absolute(env.get("LORAPOD_WORKSPACE") or _default_workspace())
        roots = [absolute(root).resolve() for root in env.get("LORAPOD_ALLOWED_ROOTS", "").split(os.pathsep) if root]
        defaults = [workspace.resolve() / name for name in ("dataset", "output")] if roots else []

        serverless = "RUNPOD_WEBHOOK_GET_JOB" in env or "RUNPOD_ENDPOINT_ID" in env

        def number(name: str, default: float) -> float:
            return _number(name, env[name]) if name in env else default

        return cls(
            volume=absolute(env.get("LORAPOD_VOLUME", "/runpod-volume")),
            workspace=workspace,
            cache_repo=env.get("LORAPOD_CACHE_REPO", "Aloukik21/trainer"),
            ai_toolkit_dir=absolute(env.get("AI_TOOLKIT_DIR") or BUNDLED / "ai-toolkit"),
            hf_home=home,
            hub_cache=absolute(hub_cache),
            usd_per_hour=number("LORAPOD_USD_PER_HOUR", 0) if "LORAPOD_USD_PER_HOUR" in env else None,
            caption_model=env.get("LORAPOD_CAPTION_MODEL", "Qwen/Qwen3-VL-4B-Instruct"),
            limits=Limits(
                dataset_bytes=round(number("LORAPOD_MAX_DATASET_GB", 100) * 1e9),
                files=round(number("LORAPOD_MAX_FILES", 200_000)),
                pixels=round(number("LORAPOD_MAX_MEGAPIXELS", 250) * 1e6),
                caption_bytes=round(number("LORAPOD_MAX_CAPTION_KB", 64) * 1024),
            ),
            cache_bytes=round(number("LORAPOD_CACHE_GB", 20) * 1e9),
            allowed_roots=(*roots, *defaults),
            allow_private_urls=env.get("LORAPOD_ALLOW_PRIVATE_URLS") == "1",
            forced_params={
                name.removeprefix(PARAM_PREFIX).lower(): value
                for name, value in env.items()
                if name.startswith(PARAM_PREFIX)
            },
            store=env.get("LORAPOD_STORE"),
            max_seconds=number("LORAPOD_MAX_SECONDS", 0) or None,
            upload_seconds=number("LORAPOD_UPLOAD_SECONDS", 300),
            retry_seconds=number("LORAPOD_RETRY_SECONDS", 120),
            runpod_api_url=runpod_api_url(),
            serverless=serverless,
            standby=bool(number("LORAPOD_STANDBY", "RUNPOD_WEBHOOK_GET_JOB" in env)),
        )

    @property
    def volume_cache(self) -> Path:
        return self.volume / "huggingface-cache" / "hub"

    @property
    def state(self) -> Path:
        """The one folder in the workspace that belongs to lorapod and not to the user."""
        return self.workspace / ".lorapod"

    @property
    def own_trainer(self) -> bool:
        return (self.ai_toolkit_dir / "lorapod_trainer").is_dir()


def absolute(path: str | Path) -> Path:
    # Not Path.expanduser, which raises on a name such as "~photos".
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def hf_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("HF_HOME") or Path(cache, "huggingface"))


def runpod_api_url() -> str:
    return (os.environ.get("LORAPOD_RUNPOD_API_URL") or "https://api.runpod.io/v2").rstrip("/")


def _default_workspace() -> Path:
    shared = Path("/workspace")
    if shared.is_dir() and os.access(shared, os.W_OK):
        return shared
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "lorapod")


def _number(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e15:
        raise JobError("invalid_request", f"The worker's {name} must be a number from 0 up, not {text!r}.")
    return value
