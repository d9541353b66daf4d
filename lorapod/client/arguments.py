"""The request that a command's paths describe: datasets, a request file, or both."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorapod.client.request_file import load_request
from lorapod.client.upload.request import is_remote_source
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.data.media import images, video
from lorapod.sources.archives import is_archive

_REQUEST_SUFFIXES = (".yaml", ".yml", ".json", ".jsonc")
_DATA_SUFFIXES = images.SUFFIXES | video.SUFFIXES | {".zip", ".tar", ".gz", ".tgz", ".rar", ".7z", ".parquet", ".toml"}
_ACCEPTED = "Give a folder, an archive, a video, a link or a request file."


def read_arguments(paths: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the request in the request file, or an empty one, and the datasets among the paths."""
    request_files = [path for path in paths if is_request_file(path)]
    datasets = [path for path in paths if path not in request_files]
    _require_existing(paths)
    _refuse_loose_files(datasets)
    if len(request_files) > 1:
        raise JobError(
            "invalid_request",
            f"{request_files[0]} and {request_files[1]} are not datasets, and a job takes at most one request file. "
            "Give one request file, and the folders that you want to train on.",
        )
    request = load_request(absolute_path(request_files[0])) if request_files else {}
    return request, datasets


def is_request_file(text: str) -> bool:
    """Tell a request file from a dataset. It may have any name, and may be a pipe, which must not be read here."""
    path = absolute_path(text)
    suffix = path.suffix.lower()
    if is_link(text) or os.path.isdir(path) or suffix in _DATA_SUFFIXES:  # noqa: PTH112 (never raises)
        return False
    if suffix in _REQUEST_SUFFIXES:
        return True
    if os.path.isfile(path) and os.access(path, os.R_OK):  # noqa: PTH113 (never raises)
        return not (is_archive(path) or video.is_clip(path))
    return os.path.lexists(path)


def _require_existing(paths: Sequence[str]) -> None:
    for text in paths:
        path = absolute_path(text)
        if not text:
            raise JobError("invalid_request", f"The path is empty. {_ACCEPTED}")
        if is_remote_source(text) or os.path.lexists(path):
            continue
        joined = " ".join(paths)
        if os.path.lexists(absolute_path(joined)):
            raise JobError("invalid_request", f'Put quotes around a path that has spaces, as in "{joined}".')
        siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []  # noqa: PTH208
        similar = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.7)
        advice = f"Did you mean {Path(text).parent / similar[0]}?" if similar else _ACCEPTED
        raise JobError("invalid_request", f"{text} does not exist. {advice}")


def _refuse_loose_files(datasets: list[str]) -> None:
    """Raise for one photo, or for the photos or clips that a shell has put in place of a pattern such as *.jpg."""
    paths = [Path(text) for text in datasets if not is_link(text) and not absolute_path(text).is_dir()]
    media = [path for path in paths if path.suffix.lower() in images.SUFFIXES | video.SUFFIXES]
    if len(media) > 1:
        problem = f"{len(media)} separate images or clips were given."
    elif media and media[0].suffix.lower() in images.SUFFIXES:
        problem = f"{media[0]} is a single image."
    else:
        return
    folder = media[0].parent
    if all(path.parent == folder for path in media):
        advice = f"To train on everything in that folder, give the folder itself: {absolute_path(folder)}"
    else:
        advice = "Put the files in one folder, and give that folder."
    raise JobError("dataset", f"{problem} A LoRA is trained on a folder. {advice}")
