"""The worker's disposable files, and `cleanup`.

Everything under `<workspace>/.lorapod/scratch` can be made again. Nothing else is ever removed, except
the caches that ostris/ai-toolkit leaves inside dataset folders, and the outputs that a job has released.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, locked, size_of
from lorapod.core.settings import Settings

_PEER_CACHE_FOLDERS = frozenset({"_latent_cache", "_t_e_cache"})
_PEER_CACHE_FILE = ".aitk_size.json"
_DATASETS = "datasets.json"
_RELEASED = "released.json"
KEPT_JOBS = 3  # on a serverless worker, besides those that are running


def _root(settings: Settings) -> Path:
    return settings.state / "scratch"


def _gate(settings: Settings) -> Path:
    """Held while a job claims its folder or cleanup runs, so that neither sees the other half done."""
    return settings.state / "scratch.lock"


@contextlib.contextmanager
def job_folder(settings: Settings, name: str, datasets: Iterable[Path], *, keep: bool = True) -> Iterator[Path]:
    """A folder for one job's files and downloads. The job is live, and safe from cleanup, inside the block.

    Its `dataset` folder goes when the job ends, and the rest too unless it is to `keep` until cleanup. A serverless
    worker, which nobody tidies, keeps those of its last few jobs only.
    """
    folder = _root(settings) / "jobs" / name
    with contextlib.ExitStack() as stack:
        with locked(_gate(settings)):
            if not stack.enter_context(locked(folder / "lock", wait=False)):
                raise JobError(
                    "conflict", f"A job named {name} is already running: wait for it, or choose another name."
                )
            atomic_write(folder / _DATASETS, json.dumps([str(path.resolve()) for path in datasets]).encode())
            (folder / _RELEASED).unlink(missing_ok=True)  # this job may take those files over
            if settings.serverless:
                ended = [other for other in _root(settings).glob("jobs/*/") if not _is_live(other)]
                for old in sorted(ended, key=_last_used)[:-KEPT_JOBS]:
                    _remove_job(old)
        shutil.rmtree(folder / "dataset", ignore_errors=True)  # of a worker that died
        stack.callback(shutil.rmtree, folder / "dataset" if keep else folder, ignore_errors=True)
        yield folder


def release(folder: Path, paths: Iterable[Path]) -> None:
    """Let these go when the job's folder does: a file unless it has changed since, and a folder if it is empty."""
    with contextlib.suppress(OSError):
        released = {str(path): path.lstat().st_mtime_ns for path in paths}
        atomic_write(folder / _RELEASED, json.dumps(released).encode())


@contextlib.contextmanager
def encoder_cache(settings: Settings) -> Iterator[Path]:
    """The folder of encoded latents, embeddings and captions, which cleanup leaves alone inside the block."""
    _trim(settings)
    try:
        with locked(settings.state / "encoded.lock", shared=True):
            yield _root(settings) / "encoded"
    finally:
        _trim(settings)


def _trim(settings: Settings) -> None:
    """Down to the cap, longest unused first. Not while a job runs, as it needs all of its own entries."""
    with locked(settings.state / "encoded.lock", wait=False) as unused:
        kept = 0
        entries = [(path.stat(), path) for path in _root(settings).glob("encoded/*")] if unused else []
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if path.suffix == ".partial" or (kept := kept + status.st_size) > settings.cache_bytes:
                path.unlink()


def cleanup(settings: Settings) -> int:
    """Returns the bytes freed."""
    if not settings.workspace.is_dir():
        return 0
    with locked(_gate(settings)):
        jobs = {folder: _datasets_of(folder) for folder in _root(settings).glob("jobs/*/")}
        live = [folder for folder in jobs if _is_live(folder)]
        spared = [path for folder in live for path in (folder.resolve(), *jobs[folder])]
        searched = {settings.workspace.resolve(), *(dataset for datasets in jobs.values() for dataset in datasets)}
        freed = sum(_remove(cache) for root in searched for cache in _peer_caches(root, spared))
        freed += sum(_remove_job(folder) for folder in jobs if folder not in live)
        with locked(settings.state / "encoded.lock", wait=False) as unused:
            return freed + (_remove(_root(settings) / "encoded") if unused else 0)


def _is_live(folder: Path) -> bool:
    with locked(folder / "lock", wait=False) as held:
        return not held


def _last_used(folder: Path) -> int:
    try:
        return (folder / _DATASETS).stat().st_mtime_ns
    except OSError:
        return 0


def _released(folder: Path) -> dict[str, int]:
    try:
        return json.loads((folder / _RELEASED).read_bytes())
    except (OSError, ValueError):
        return {}


def _remove_job(folder: Path) -> int:
    released, freed = _released(folder), 0
    for path in sorted(map(Path, released), reverse=True):  # a folder's content comes before it
        with contextlib.suppress(OSError):
            if path.is_dir():
                path.rmdir()
            elif path.lstat().st_mtime_ns == released[str(path)]:
                freed += _remove(path)
    return freed + _remove(folder)


def _datasets_of(folder: Path) -> list[Path]:
    try:
        return [Path(path) for path in json.loads((folder / _DATASETS).read_bytes())]
    except (OSError, ValueError):
        return []


def _peer_caches(root: Path, spared: list[Path]) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):  # links are not followed
        here = Path(parent)
        if any(here.is_relative_to(dataset) for dataset in spared):
            folders.clear()
            continue
        caches = [name for name in folders if name in _PEER_CACHE_FOLDERS]
        folders[:] = [name for name in folders if name not in caches]
        yield from (here / name for name in caches if not (here / name).is_symlink())
        if _PEER_CACHE_FILE in files:
            yield here / _PEER_CACHE_FILE


def _remove(path: Path) -> int:
    try:
        size = size_of(path)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    except OSError:  # absent, or in a read-only dataset
        return 0
    return size
