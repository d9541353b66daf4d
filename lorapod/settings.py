"""The operator's settings, read from the environment into one typed object."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorapod.errors import JobError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the presets and the trainer inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
PARAM_PREFIX = "LORAPOD_PARAM_"
_RESERVED = ("LORAPOD_STORE", "LORAPOD_MAX_SECONDS", "LORAPOD_ALLOWED_ROOTS")


@dataclass(frozen=True, kw_only=True)
class Settings:
    volume: Path
    workspace: Path
    cache_repo: str
    ai_toolkit_dir: Path
    hf_home: Path
    hub_cache: Path
    usd_per_hour: float | None
    forced_params: Mapping[str, str]
    unsupported: tuple[str, ...]  # variables that are set, and that this version cannot obey

    @classmethod
    def from_env(cls) -> "Settings":
        env = {name: value for name, value in os.environ.items() if value}
        home = hf_home()
        hub_cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or home / "hub"
        return cls(
            volume=absolute(env.get("LORAPOD_VOLUME", "/runpod-volume")),
            workspace=absolute(env.get("LORAPOD_WORKSPACE") or _default_workspace()),
            cache_repo=env.get("LORAPOD_CACHE_REPO", "Aloukik21/trainer"),
            ai_toolkit_dir=absolute(env.get("AI_TOOLKIT_DIR") or BUNDLED / "ai-toolkit"),
            hf_home=home,
            hub_cache=absolute(hub_cache),
            usd_per_hour=_price(env.get("LORAPOD_USD_PER_HOUR")),
            forced_params={
                name.removeprefix(PARAM_PREFIX).lower(): value
                for name, value in env.items()
                if name.startswith(PARAM_PREFIX)
            },
            unsupported=tuple(name for name in _RESERVED if name in env),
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


def _default_workspace() -> Path:
    shared = Path("/workspace")
    if shared.is_dir() and os.access(shared, os.W_OK):
        return shared
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "lorapod")


def _price(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        price = float(text)
    except ValueError:
        price = math.nan
    if not 0 <= price < math.inf:
        raise JobError("invalid_request", f"LORAPOD_USD_PER_HOUR must be a number such as 2.69, not {text!r}.")
    return price
