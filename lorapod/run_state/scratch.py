"""The worker's disposable files, and `cleanup`.

Everything under `<workspace>/.lorapod/scratch` can be made again. Nothing else is ever removed, except
the caches that ostris/ai-toolkit leaves inside dataset folders, and the outputs that a job has released.
"""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, locked, total_size
from lorapod.core.settings import Settings
from lorapod.formats.records import OWNER_FILE

_UPSTREAM_CACHE_FOLDERS = frozenset({"_latent_cache", "_t_e_cache"})
_UPSTREAM_CACHE_FILE = ".aitk_size.json"
_DATASETS = "datasets.json"
_RELEASED = "released.json"
KEPT_JOBS = 3  # on a serverless worker with LORAPOD_KEEP_JOB_FILES, besides those that are running


def _root(settings: Settings) -> Path:
    return settings.state_dir / "scratch"


def _cleanup_lock(settings: Settings) -> Path:
    """Name the lock that is held while a job claims its folder or cleanup runs, so that the two never overlap."""
    return settings.state_dir / "scratch.lock"


def _encoder_cache_lock(settings: Settings) -> Path:
    """Name the lock that all jobs share while they use the encoder cache."""
    return settings.state_dir / "encoded.lock"


@contextlib.contextmanager
def job_folder(
    settings: Settings, name: str, datasets: Iterable[Path], *, keep: bool = True, store_id: str = ""
) -> Iterator[Path]:
    """Claim a folder for one job's files and downloads. Inside the block the job is live, and safe from cleanup.

    The `dataset` subfolder is removed when the job ends. With `keep`, the rest stays until cleanup. Nobody runs
    cleanup on a serverless worker, so it keeps at most the folders of its last few jobs. Jobs of one name in different
    stores have different folders.
    """
    folder = _root(settings) / "jobs" / (f"{name}@{store_id}" if store_id else name)
    with contextlib.ExitStack() as after_unlocking, contextlib.ExitStack() as stack:
        with locked(_cleanup_lock(settings)):
            if not stack.enter_context(locked(folder / "lock", wait=False)):
                raise JobError(
                    "conflict", f"A job named {name} is already running. Wait for it to end, or choose another name."
                )
            atomic_write(folder / _DATASETS, json.dumps([str(path.resolve()) for path in datasets]).encode())
            if settings.serverless:
                _remove_old_jobs(settings)
        shutil.rmtree(folder / "dataset", ignore_errors=True)  # of a worker that died
        stack.callback(shutil.rmtree, folder / "dataset" if keep else folder, ignore_errors=True)
        if sys.platform == "win32" and not keep:  # the lock file cannot be deleted until it is closed
            after_unlocking.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def release(folder: Path, paths: Iterable[Path]) -> None:
    """Mark paths to be removed with the job's folder. A file that has changed since stays, as does a full folder."""
    with contextlib.suppress(OSError):
        released = _released(folder) | {str(path): path.lstat().st_mtime_ns for path in paths}
        atomic_write(folder / _RELEASED, json.dumps(released).encode())


def take_back(folder: Path) -> None:
    """Keep the files that an earlier job of this name has released, because this job trains on from them."""
    (folder / _RELEASED).unlink(missing_ok=True)


@contextlib.contextmanager
def encoder_cache(settings: Settings) -> Iterator[Path]:
    """Yield the folder of encoded latents, embeddings and captions. Cleanup leaves it alone inside the block."""
    if settings.forgets_jobs:
        # Workers on one volume would never all be idle, so each has a cache of its own, which counts as a job's folder.
        folder = _root(settings) / "jobs" / f"_encoded@{settings.pod_id}"
        with contextlib.ExitStack() as stack:
            with locked(_cleanup_lock(settings)):
                stack.enter_context(locked(folder / "lock", shared=True))
            yield folder / "encoded"
        return
    _trim_encoder_cache(settings)
    try:
        with locked(_encoder_cache_lock(settings), shared=True):
            yield shared_encoder_cache(settings)
    finally:
        _trim_encoder_cache(settings)


def _trim_encoder_cache(settings: Settings) -> None:
    """Shrink the cache to its limit, least recently used first. A running job needs its entries, and prevents this."""
    with locked(_encoder_cache_lock(settings), wait=False) as unused:
        if not unused:
            return
        entries = [(path.stat(), path) for path in _root(settings).glob("encoded/*")]
        total_bytes = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if path.suffix == ".partial":
                _remove(path)
                continue
            total_bytes += status.st_size
            if total_bytes > settings.cache_bytes:
                path.unlink()


def shared_encoder_cache(settings: Settings) -> Path:
    return _root(settings) / "encoded"


def cleanup(settings: Settings) -> int:
    """Remove every disposable file that no running job uses, and return the bytes freed."""
    if not settings.workspace.is_dir():
        return 0
    return _remove_ended(settings, None, also_search=[settings.workspace.resolve()])


def forget_job(settings: Settings, name: str | None = None) -> int:
    """Remove what the ended jobs of that name have left, or all ended jobs. Return the bytes freed.

    The whole encoder cache goes with them, since its entries do not say whose they are.
    """
    if not _root(settings).is_dir():
        return 0
    return _remove_ended(settings, name, also_search=[])


def _remove_ended(settings: Settings, name: str | None, *, also_search: list[Path]) -> int:
    with locked(_cleanup_lock(settings)):
        datasets = {folder: _datasets_of(folder) for folder in _root(settings).glob("jobs/*/")}
        live = [folder for folder in datasets if _is_live(folder)]
        in_use = [path for folder in live for path in (folder.resolve(), *datasets[folder])]
        ended = [folder for folder in datasets if folder not in live and name in (None, folder.name.partition("@")[0])]
        roots = set(also_search).union(*(datasets[folder] for folder in ended))
        freed = sum(_remove(cache) for root in roots for cache in _upstream_caches(root, in_use))
        freed += sum(_remove_job(folder) for folder in ended)
        with locked(_encoder_cache_lock(settings), wait=False) as unused:
            if unused:
                freed += _remove(shared_encoder_cache(settings))
    return freed


def _remove_old_jobs(settings: Settings) -> None:
    ended = [folder for folder in _root(settings).glob("jobs/*/") if not _is_live(folder)]
    for folder in sorted(ended, key=_last_used)[:-KEPT_JOBS]:
        _remove_job(folder)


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
    """Remove a job's folder and the paths that it has released. Returns the bytes freed."""
    released = _released(folder)
    freed = 0
    for path in sorted(map(Path, released), reverse=True):  # a folder's content comes before it
        with contextlib.suppress(OSError):
            if path.is_dir():
                path.rmdir()
            elif path.name == OWNER_FILE and list(path.parent.iterdir()) != [path]:
                continue  # it must go on saying whose the remaining files are
            elif path.lstat().st_mtime_ns == released[str(path)]:
                freed += _remove(path)
    return freed + _remove(folder)


def _datasets_of(folder: Path) -> list[Path]:
    try:
        return [Path(path) for path in json.loads((folder / _DATASETS).read_bytes())]
    except (OSError, ValueError):
        return []


def _upstream_caches(root: Path, spared: list[Path]) -> Iterator[Path]:
    """Find the caches that ostris/ai-toolkit has left under `root`, except those under a `spared` folder."""
    for parent, folders, files in os.walk(root):  # links are not followed
        here = Path(parent)
        if any(here.is_relative_to(dataset) for dataset in spared):
            folders.clear()
            continue
        caches = [name for name in folders if name in _UPSTREAM_CACHE_FOLDERS]
        folders[:] = [name for name in folders if name not in caches]
        yield from (here / name for name in caches if not (here / name).is_symlink())
        if _UPSTREAM_CACHE_FILE in files:
            yield here / _UPSTREAM_CACHE_FILE


def _remove(path: Path) -> int:
    try:
        size = total_size(path)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    except OSError:  # absent, or in a read-only dataset
        return 0
    return size
