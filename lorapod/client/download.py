"""The download of a result's files to this computer. LoRAs and previews are checked against their checksums."""

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorapod.client import parallel_download
from lorapod.client.job_store import JobStore
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.file_names import original_name, path_below
from lorapod.core.files import atomic_write, retry_while_in_use, sha256
from lorapod.core.results import Result, without_urls
from lorapod.core.units import format_count
from lorapod.formats import records
from lorapod.formats.records import Save, SavedLora, StoredLora, StoredPreview
from lorapod.hub import lookups
from lorapod.report.model_card import CARD
from lorapod.report.page import REPORT
from lorapod.run_state.saves import dump_saves
from lorapod.run_state.trained_job import is_intact

LARGE_BYTES = 2 * parallel_download.RANGE_BYTES  # A LoRA of this size or more is downloaded in parallel ranges.
_OPTIONAL_FILES = (REPORT, CARD, records.LOG_KEY, "config.yaml", "metrics.jsonl")
_DAMAGED_RESULT = (
    "Nothing was downloaded, because the job's result is damaged or has an invalid file path. Check the job's files "
    "in the store."
)


def pull(
    store: JobStore,
    result: Result,
    folder: Path,
    on_file: Callable[[str], None],
    *,
    owns_folder: bool = True,
    owns_captions: bool = True,
    lora_folder: str = "",
    with_saves: Callable[[Result], Result] = lambda result: result,
) -> Result:
    """Download the result's files to the folder, and return the result with their paths on this computer.

    `on_file` is called with a description of each download before it starts. Files without a checksum are taken only
    if the job `owns_folder`. The LoRAs are in the store's subfolder `lora_folder`. `with_saves` completes the result
    once the files are here.
    """
    loras, previews = _validated_files(result, lora_folder)
    if not (loras or owns_folder):  # The folder on this computer may be another job's too, and stays as it is.
        return _with_local_paths(result | {"samples": [], "saves": []}, folder, [REPORT], has_captions=False)
    if _is_store_folder(store, folder):
        for lora in loras:
            _require_intact(store, lora, folder / lora.file)
        missing = [*_needed_previews(previews, folder), *([] if owns_folder else [REPORT])]
        return with_saves(_with_local_paths(result, folder, missing, has_captions=owns_folder and owns_captions))
    with writing_to(folder):
        for lora in loras:
            _provide_lora(store, lora, folder / lora.file, on_file)
        on_file("previews and the report")
        caption_keys = _caption_keys(store) if owns_folder and owns_captions else []
        _set_other_captions_aside(store, caption_keys, folder)
        other_keys = [*_OPTIONAL_FILES, *caption_keys] if owns_folder else []
        missing = _download_other_files(store, previews, other_keys, folder)
        if lora_folder:  # The store's report is about an earlier save.
            missing.append(REPORT)
        result = with_saves(_with_local_paths(result, folder, missing, has_captions=bool(caption_keys)))
        atomic_write(folder / records.RESULT_KEY, json.dumps(without_urls(result), indent=1).encode())
    return result


def pull_saves(
    store: JobStore, saves: list[Save], paths: Mapping[str, Path], folder: Path, on_file: Callable[[str], None]
) -> list[Save]:
    """Download saves to their `paths` in the folder, which are by key. Return them with every checksum and size."""
    is_in_place = _is_store_folder(store, folder)

    def pull_lora(lora: SavedLora) -> SavedLora:
        path = paths[lora.key]
        if is_in_place:
            _require_intact(store, lora, path)
        else:
            _provide_lora(store, lora, path, on_file)
        return lora.model_copy(update={"sha256": lora.sha256 or sha256(path), "bytes": path.stat().st_size})

    with writing_to(folder):
        return [save.model_copy(update={"loras": list(map(pull_lora, save.loras))}) for save in saves]


def locate_saves(store: JobStore, saves: list[Save], links: Mapping[str, str], folder: Path) -> list[dict[str, Any]]:
    """Return saves as a result has them. A file has a path if it is in the folder, or in a store on this computer."""

    def path_of(lora: SavedLora) -> Path | None:
        path = folder / lora.file
        if lora.sha256 and not _is_store_folder(store, folder) and is_intact(path, lora):
            return path
        stored = Path(store.location.root, folder.name, lora.key)
        return stored if store.location.kind == "folder" and stored.exists() else None

    return dump_saves(saves, links, path_of)


def validated_saves(result: Result) -> list[Save]:
    """Return the result's saves. Their names come from a remote source."""
    try:
        return [Save.model_validate(save) for save in result.get("saves") or []]
    except ValidationError:
        raise JobError("store", _DAMAGED_RESULT) from None


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Create the folder, and turn a failure to write there into a JobError."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        job_error = as_job_error(error)
        if job_error.code == "disk_full":
            raise job_error from None
        raise JobError(
            "invalid_request", f"{folder} cannot be written ({error.strerror}). {Advice.CHOOSE_ANOTHER_FOLDER}."
        ) from None


def _validated_files(result: Result, lora_folder: str) -> tuple[list[SavedLora], list[StoredPreview]]:
    """Return the result's LoRAs and previews. Their names come from a remote source and decide where files go."""
    try:
        loras = [StoredLora.model_validate(lora) for key in ("loras", "last_loras") for lora in result.get(key) or []]
        previews = [StoredPreview.model_validate(preview) for preview in result.get("samples") or []]
    except ValidationError:
        raise JobError("store", _DAMAGED_RESULT) from None
    # LoRAs belong at the top of the job's folder, and previews in samples/.
    if any("/" in lora.file for lora in loras) or any("/" not in preview.file for preview in previews):
        raise JobError("store", _DAMAGED_RESULT)
    validated_saves(result)
    return [SavedLora.of(lora, 0, lora_folder) for lora in loras], previews


def _is_store_folder(store: JobStore, folder: Path) -> bool:
    """Tell whether the folder is the job's own folder in the store, so that there is nothing to download."""
    return store.location.kind == "folder" and Path(store.location.root, folder.name).resolve() == folder.resolve()


def _provide_lora(store: JobStore, lora: SavedLora, path: Path, on_file: Callable[[str], None]) -> None:
    """Download a LoRA, unless its checksum shows that it is there already."""
    if lora.sha256 and is_intact(path, lora):
        return
    on_file(lora.file)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
        partial_path = Path(scratch, "lora")
        _download_lora(store, lora, partial_path)
        if path.exists() and sha256(path) != (lora.sha256 or sha256(partial_path)):
            # It is another job's LoRA, or this job's with fewer steps.
            retry_while_in_use(functools.partial(path.rename, _unused_backup_path(path)))
        retry_while_in_use(functools.partial(partial_path.replace, path))


def _unused_backup_path(path: Path) -> Path:
    candidates = (path.with_suffix(f".earlier-{number}{path.suffix}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def _download_lora(store: JobStore, lora: SavedLora, path: Path) -> None:
    """Download one LoRA from its link, or through the store's own API if that fails."""
    url = store.links([lora.key]).get(lora.key)
    headers = lookups.authorization() if store.location.kind == "hf" else {}
    if url and lora.bytes is not None:
        methods = [parallel_download.in_one_piece]
        if lora.bytes >= LARGE_BYTES:
            methods.insert(0, parallel_download.in_ranges)
        for download in methods:
            if download(url, headers, path, lora.bytes) and is_intact(path, lora):
                return

    path.unlink(missing_ok=True)
    store.get({lora.key: path})
    _require_intact(store, lora, path)


def _require_intact(store: JobStore, lora: SavedLora, path: Path) -> None:
    if is_intact(path, lora):
        return
    problem = "does not match its checksum" if path.exists() else "is missing"
    raise JobError(
        "store",
        f"{lora.file} in {store.location} {problem}. Download it again, or resume the job to recreate the LoRA from "
        "its checkpoint.",
    )


def _caption_keys(store: JobStore) -> list[str]:
    keys = store.keys("captions", deep=True)
    return [key for key in keys if key.startswith("captions/") and ".." not in key.split("/")]


def _set_other_captions_aside(store: JobStore, caption_keys: list[str], folder: Path) -> None:
    """Rename a folder of captions that are another job's, or that the user has edited."""
    captions = folder / "captions"
    files = filter(Path.is_file, captions.rglob("*"))
    present = {original_name(path.relative_to(folder).as_posix()): path for path in files}
    if not (caption_keys and present):
        return
    stored = store.read(*present.keys() & set(caption_keys))
    if any(stored.get(key) != path.read_bytes() for key, path in present.items()):
        captions.rename(_unused_backup_path(captions))


def _download_other_files(
    store: JobStore, previews: list[StoredPreview], other_keys: list[str], folder: Path
) -> list[str]:
    """Download the previews and the other files. Return the previews and optional files that are missing."""
    other_files = {key: path_below(folder, key) for key in other_keys}
    downloaded = store.get(_needed_previews(previews, folder) | other_files)
    store.get(_needed_previews(previews, folder))  # A preview that arrived damaged gets a second try.

    bad_previews = _needed_previews(previews, folder)
    for path in bad_previews.values():
        path.unlink(missing_ok=True)
    return [*bad_previews, *(key for key in _OPTIONAL_FILES if key not in downloaded)]


def _needed_previews(previews: list[StoredPreview], folder: Path) -> dict[str, Path]:
    """Return the key and the local path of each preview that is absent from the folder or damaged there."""
    return {
        preview.file: folder / preview.file
        for preview in previews
        if not has_checksum(folder / preview.file, preview.sha256)
    }


def has_checksum(path: Path, checksum: str | None) -> bool:
    """Tell whether the file exists and matches the checksum, if there is one."""
    if checksum is None:
        return path.exists()
    try:
        return sha256(path) == checksum
    except FileNotFoundError:
        return False


def _with_local_paths(result: Result, folder: Path, missing: list[str], *, has_captions: bool) -> Result:
    """Return a copy of the result that points to the files in the folder, and leaves out the missing ones."""
    local = dict(result)
    for key in ("loras", "last_loras", "samples"):
        present = [item for item in result.get(key) or [] if item["file"] not in missing]
        local[key] = [item | {"path": str(folder / item["file"])} for item in present]

    local["report"] = None
    if REPORT not in missing and (folder / REPORT).exists():
        local["report"] = (result.get("report") or {}) | {"file": REPORT, "path": str(folder / REPORT)}
    local["output_path"] = str(folder.parent)
    captions_folder = folder / "captions"
    local["captions_path"] = str(captions_folder) if has_captions and captions_folder.is_dir() else None

    local["warnings"] = list(result.get("warnings", []))
    missing_previews = set(missing) - set(_OPTIONAL_FILES)
    if missing_previews:
        local["warnings"].append(f"The store has lost or damaged {format_count(len(missing_previews), 'preview')}.")
    return local
