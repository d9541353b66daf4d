"""Bringing a result's files to this computer, each checked against its checksum."""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lorapod.client import parallel_download
from lorapod.client.job_store import JobStore
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.files import atomic_write, sha256
from lorapod.core.results import Result, without_links
from lorapod.formats import records
from lorapod.hub import lookups
from lorapod.report.model_card import CARD
from lorapod.report.page import REPORT

LARGE_BYTES = 2 * parallel_download.RANGE_BYTES
_PAGES = (REPORT, CARD, records.LOG, "config.yaml", "metrics.jsonl")
_UNSOUND = "The job's result is damaged or names a file out of its place, and was not fetched: check the store."
_LISTS: dict[str, type[BaseModel]] = {
    "loras": records.StoredLora,
    "last_loras": records.StoredLora,
    "samples": records.StoredPreview,
}


def pull(store: JobStore, result: Result, folder: Path, on_file: Callable[[str], None]) -> Result:
    try:  # the files' names come from far away, and decide where they go
        listed = {key: [kind.model_validate(each) for each in result.get(key) or []] for key, kind in _LISTS.items()}
    except ValidationError:
        raise JobError("store", _UNSOUND) from None
    loras: list[Any] = [*listed["loras"], *listed["last_loras"]]
    if any("/" in lora.file for lora in loras) or any("/" not in each["file"] for each in result.get("samples") or []):
        raise JobError("store", _UNSOUND)
    if not (store.place.kind == "folder" and Path(store.place.root, folder.name).resolve() == folder.resolve()):
        try:
            missing = _download(store, loras, listed["samples"], folder, on_file)
            result = _located(result, folder, missing)
            atomic_write(folder / records.RESULT, json.dumps(without_links(result), indent=1).encode())
        except OSError as error:
            if (known := as_job_error(error)).code == "disk_full":
                raise known from None
            raise JobError(
                "invalid_request", f"{folder} cannot be written ({error.strerror}): pass another --out."
            ) from None
        return result
    return _located(result, folder, [])


def _download(
    store: JobStore, loras: list[records.StoredLora], samples: list[Any], folder: Path, on_file: Callable[[str], None]
) -> list[str]:
    """Returns the previews and pages that could not be had."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as scratch:
        for lora in loras:
            if not _is_sound(path := folder / lora.file, lora.sha256):
                on_file(lora.file)
                _fetch_lora(store, lora, partial := Path(scratch, "lora"))
                if path.exists():  # another job's, or one with fewer steps
                    names = (path.with_suffix(f".earlier-{n}{path.suffix}") for n in itertools.count(1))
                    path.rename(next(name for name in names if not name.exists()))
                shutil.move(partial, path)
    on_file("previews and the report")
    captions = [
        key for key in store.keys("captions", deep=True) if key.startswith("captions/") and ".." not in key.split("/")
    ]

    def unsound() -> dict[str, Path]:
        return {each.file: folder / each.file for each in samples if not _is_sound(folder / each.file, each.sha256)}

    found = store.get(unsound() | {key: folder / key for key in (*_PAGES, *captions)})
    store.get(unsound())
    for path in (missing := unsound()).values():
        path.unlink(missing_ok=True)
    return [*missing, *(key for key in _PAGES if key not in found)]


def _fetch_lora(store: JobStore, lora: records.StoredLora, path: Path) -> None:
    url = store.links([lora.file]).get(lora.file)
    headers = lookups.authorization() if store.place.kind == "hf" else {}
    ways = [*([parallel_download.in_ranges] if lora.bytes >= LARGE_BYTES else []), parallel_download.in_one_piece]
    if url and any(way(url, headers, path, lora.bytes) and _is_sound(path, lora.sha256) for way in ways):
        return
    exists = store.get({lora.file: path})
    if not (exists and _is_sound(path, lora.sha256)):
        problem = "does not match its checksum" if exists else "is missing"
        raise JobError(
            "store",
            f"{lora.file} in {store.place} {problem}: pull again, or resume the job, which makes it anew from its "
            "checkpoint.",
        )


def _is_sound(path: Path, digest: str | None) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return digest == (sha256(path) if digest else None) and path.exists()
    return False


def _located(result: Result, folder: Path, missing: list[str]) -> Result:
    here = {
        key: [
            each | {"path": str(folder / each["file"])} for each in result.get(key) or [] if each["file"] not in missing
        ]
        for key in _LISTS
    }
    report = (result.get("report") or {}) | {"file": REPORT, "path": str(folder / REPORT)}
    previews = set(missing) - set(_PAGES)
    lost = [f"{len(previews)} preview(s) are missing or damaged in the store."] if previews else []
    return (result | here) | {
        "report": report if REPORT not in missing and (folder / REPORT).exists() else None,
        "output_path": str(folder.parent),
        "captions_path": str(folder / "captions") if (folder / "captions").is_dir() else None,
        "warnings": [*result.get("warnings", []), *lost],
    }
