"""LORAPOD_ALLOWED_ROOTS: the folders that a request may read and write."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapod.core.errors import JobError, listed
from lorapod.core.qtypes import split_qtype
from lorapod.core.settings import Settings, absolute
from lorapod.core.urls import is_link

_PATH_KEY = re.compile(r"path|folder|_dir$|ctrl_img")
_TEXT_KEYS = frozenset(
    {"trigger_word", "default_caption", "prompt", "prompts", "neg", "diff_output_preservation_class"}
    | {"project_name", "run_name"}
)
# These may name a Hub repo instead, and their files are read by other libraries.
_WEIGHT_KEYS = frozenset({"name_or_path", "extras_name_or_path", "assistant_lora_path", "model_paths", "qtype"})
OUTSIDE = "is outside the folders that this worker allows (LORAPOD_ALLOWED_ROOTS)"


def is_allowed(path: Path, roots: tuple[Path, ...]) -> bool:
    """Links are followed to their end. No roots means no limit."""
    real = Path(os.path.realpath(path)) if roots else path
    return not roots or any(real.is_relative_to(root) for root in roots)


def require_allowed(settings: Settings, values: dict[str, Any]) -> None:
    """Every path in a process block, or in any other such tree. The answer never tells whether one exists."""
    roots = settings.allowed_roots
    problems = [
        f"{key} {path} {OUTSIDE}: use a path under {' or '.join(map(str, roots))}."
        for key, path in (_paths("", values) if roots else ())
        if not is_allowed(path, roots)
        or (key in _WEIGHT_KEYS and not all(is_allowed(link, roots) for link in _links_in(path)))
    ]
    if problems:
        raise JobError("invalid_request", listed(problems))


def _paths(key: str, value: Any) -> Iterator[tuple[str, Path]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _paths(key if key == "model_paths" else name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _paths(key, item)
    elif isinstance(value, str) and value and key not in _TEXT_KEYS and "\0" not in value:
        value = (split_qtype(value)[1] or "") if key == "qtype" else value
        path, anchored = absolute(value), value.startswith(("/", "~", ".")) and key != "caption_ext"
        if key in _WEIGHT_KEYS:
            if value and (anchored or key == "model_paths" or ".." in value or os.path.lexists(path)):
                yield key, path
        elif (_PATH_KEY.search(key) and not is_link(value)) or anchored:  # a checkout may read keys unknown to us
            yield key, path


def _links_in(folder: Path) -> Iterator[Path]:
    """As deep as a diffusers folder goes."""
    if os.path.isdir(folder):  # noqa: PTH112
        yield from (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_symlink())
