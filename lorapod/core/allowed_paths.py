"""Keeping the paths in a request inside the folders that LORAPOD_ALLOWED_ROOTS names, and out of other jobs' files."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lorapod.core.errors import JobError, join_problems
from lorapod.core.qtypes import split_qtype
from lorapod.core.settings import Settings, absolute_path
from lorapod.core.urls import is_link

_PATH_KEY = re.compile(r"path|folder|_dir$|ctrl_img")
# These hold free text, which may look like a path.
_TEXT_KEYS = frozenset(
    {"trigger_word", "default_caption", "prompt", "prompts", "neg", "diff_output_preservation_class"}
    | {"project_name", "run_name"}
)
# These may name a Hub repo instead of a path. Other libraries read their files, so symlinks are checked here.
_WEIGHT_KEYS = frozenset(
    {"name_or_path", "extras_name_or_path", "distilled_name_or_path", "assistant_lora_path", "model_paths", "qtype"}
    | {"low_noise_name_or_path", "score_model"}
)
OUTSIDE_ALLOWED_ROOTS = "is outside the folders that this worker allows (LORAPOD_ALLOWED_ROOTS)"


def is_allowed(path: Path, roots: tuple[Path, ...]) -> bool:
    """Return whether `path` is under one of `roots` once symlinks are resolved. With no roots, every path is."""
    if not roots:
        return True
    real_path = Path(os.path.realpath(path))
    return any(real_path.is_relative_to(root) for root in roots)


def require_allowed_paths(settings: Settings, values: dict[str, Any]) -> None:
    """Raise if any path in a process block, or in similar nested data, is outside the allowed folders.

    The error never reveals whether a path exists.
    """
    roots = settings.allowed_roots
    if not roots:
        return
    root_names = " or ".join(map(str, roots))
    problems = [
        f"{key} {path} {OUTSIDE_ALLOWED_ROOTS}. Use a path under {root_names}."
        for key, path in _find_paths("", values)
        if not _stays_inside(key, path, roots)
    ]
    if problems:
        raise JobError("invalid_request", join_problems(problems))


def require_apart_from(private_folders: Collection[Path], values: dict[str, Any]) -> None:
    """Raise if any path in nested data leads into one of the folders, or to a folder that contains one."""
    real_folders = [folder.resolve() for folder in private_folders]
    problems = []
    for key, path in _find_paths("", values):
        real_path = Path(os.path.realpath(path))
        if any(real_path.is_relative_to(folder) or folder.is_relative_to(real_path) for folder in real_folders):
            problems.append(
                f"{key} {path} reaches files that this worker keeps for other jobs. To use an earlier job's file, "
                "give its link or its path in the store."
            )
    if problems:
        raise JobError("invalid_request", join_problems(problems))


def _stays_inside(key: str, path: Path, roots: tuple[Path, ...]) -> bool:
    if not is_allowed(path, roots):
        return False
    if key in _WEIGHT_KEYS:
        return all(is_allowed(symlink, roots) for symlink in _symlinks_in(path))
    return True


def _find_paths(key: str, value: Any) -> Iterator[tuple[str, Path]]:
    """Yield every local path in nested data, with the key that holds it."""
    if isinstance(value, dict):
        for name, item in value.items():
            item_key = key if key == "model_paths" else name  # its own keys are component names
            yield from _find_paths(item_key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _find_paths(key, item)
    elif isinstance(value, str) and "\0" not in value:
        text = value
        if key == "qtype":
            _, recovery_adapter = split_qtype(value)
            text = recovery_adapter or ""
        if _is_local_path(key, text):
            yield key, absolute_path(text)


def _is_local_path(key: str, text: str) -> bool:
    if not text or key in _TEXT_KEYS:
        return False
    starts_like_path = text.startswith(("/", "~", ".")) and key != "caption_ext"
    if key in _WEIGHT_KEYS:
        if key.endswith("name_or_path") and is_link(text) and key != "extras_name_or_path":
            return False
        return starts_like_path or key == "model_paths" or ".." in text or os.path.lexists(absolute_path(text))
    if starts_like_path:  # under any key, because an upstream trainer may read keys that lorapod does not know
        return True
    return _PATH_KEY.search(key) is not None and not is_link(text)


def _symlinks_in(folder: Path) -> Iterator[Path]:
    """Yield the symlinks in the top two levels of a folder, which is as deep as a diffusers folder goes."""
    if not os.path.isdir(folder):  # noqa: PTH112
        return
    for pattern in ("*", "*/*"):
        yield from filter(Path.is_symlink, folder.glob(pattern))
