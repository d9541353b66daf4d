"""Downloading the parts that are missing.

huggingface_hub reads its settings when it is imported: call `configure_hub` before importing this.
"""

import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.files import atomic_write, locked, total_size
from lorapod.core.settings import Settings
from lorapod.hub.errors import hub_errors
from lorapod.hub.timeouts import commit_of
from lorapod.models import Source
from lorapod.process import hub_download, liveness
from lorapod.weights import cache_dirs
from lorapod.weights.disk_space import roots_with_room
from lorapod.weights.link_download import LinkDownload, locate_link
from lorapod.weights.resolve import Origin, Part

log = logging.getLogger(__name__)
_PARALLEL_FILES = 4
_LOCK_POLL_SECONDS = 0.5
_RepoListing = tuple[str, dict[PurePosixPath, int]]  # the commit, and each file's size


@dataclass(frozen=True)
class _RepoDownload:
    part: Part
    source: Source
    commit: str
    sizes: dict[str, int]  # by file name

    @property
    def origin(self) -> str:
        return self.source.repo

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes.values())

    def folder(self, root: Path) -> Path:
        return cache_dirs.download_folder(root, self.source.repo, self.part.unit(self.source))

    def fetch_into(self, staging: Path) -> Path:
        """Download the files, and return the folder that holds them."""

        def fetch_file(name: str) -> None:
            path_in_repo = str(PurePosixPath(self.source.folder, name))
            with hub_errors(self.source.repo, "weights"):
                hub_download.download_file(self.source.repo, path_in_repo, revision=self.commit, folder=staging)

        for unfinished in staging.rglob("*.incomplete"):  # finished files of a killed attempt are kept
            unfinished.unlink()
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            list(pool.map(fetch_file, self.sizes))
        return staging / self.source.folder


_Download = _RepoDownload | LinkDownload


def _staging(download: _Download, root: Path) -> Path:
    folder = download.folder(root)
    return folder.with_name(f".{folder.name}.partial")


def _bytes_left(download: _Download, root: Path) -> int:
    if download.part.complete_path_in(download.folder(root)):
        return 0
    return max(0, download.total_bytes - total_size(_staging(download, root)))


def download_missing(settings: Settings, parts: list[Part]) -> dict[str, Path]:
    """Return every part's path. All repos are listed, and room is found, before the first byte is fetched."""
    list_repo = functools.cache(_list_repo)
    paths = {}
    downloads: list[_Download] = []
    for part in parts:
        located = locate_link(settings, part, part.link) if part.link else _locate(part, list_repo)
        if isinstance(located, Path):
            paths[part.name] = located
        else:
            downloads.append(located)
    if not downloads:
        return paths
    # Smallest first: a gated repo refuses at its first file, and should do so before the long wait.
    downloads.sort(key=lambda download: download.total_bytes)

    def bytes_left(root: Path) -> int:
        return sum({download.folder(root): _bytes_left(download, root) for download in downloads}.values())

    with contextlib.ExitStack() as in_use:
        in_use.enter_context(cache_dirs.in_use(settings, paths.values()))
        for root in roots_with_room(settings, bytes_left):
            while downloads:
                path = _fetch_unless_full(downloads[0], root)
                if path is None:
                    break
                paths[downloads.pop(0).part.name] = path
                in_use.enter_context(cache_dirs.in_use(settings, [path]))
            if not downloads:
                return paths
    gigabytes = sum(download.total_bytes for download in downloads) / 1e9
    folders = ", ".join(map(str, cache_dirs.download_roots(settings)))
    raise JobError(
        "disk_full",
        f"The weights need {gigabytes:.1f} GB more disk space, and none of these folders is both writable and large "
        f"enough: {folders}. Give the worker a larger disk, a network volume or a cached model.",
    )


def _locate(part: Part, list_repo: Callable[[str, str], _RepoListing]) -> Path | _RepoDownload:
    """Return the part's path on this machine, or else its download, from the first origin that has it."""
    for origin in part.origins:
        path = part.local(origin)
        if path:
            return path
        if origin.may_download:
            for source in origin.sources:
                download = _download_from(part, source, list_repo(source.repo, source.revision))
                if download:
                    return download
        _mark_absent(origin)
    repos = " or ".join(source.repo for origin in part.origins for source in origin.sources)
    raise JobError(
        "weights",
        f"There is no {part.file or part.name} in {repos}. Use a repo in diffusers' layout, with safetensors files.",
    )


def _download_from(part: Part, source: Source, listing: _RepoListing) -> _RepoDownload | None:
    commit, files = listing
    sizes = {path.name: size for path, size in files.items() if path.parent == PurePosixPath(source.folder)}
    names = part.files_in(sizes)
    if not names:
        return None
    return _RepoDownload(part, source, commit, {name: sizes[name] for name in names})


def _mark_absent(origin: Origin) -> None:
    """Write the first marker that can be written, so that the next job need not ask the Hub."""
    for marker in origin.absence_markers:
        with contextlib.suppress(OSError):
            atomic_write(marker, b"")
            return


def _list_repo(repo: str, revision: str) -> _RepoListing:
    with hub_errors(repo, "weights"):
        commit = commit_of(repo, "model", revision)
        tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
        return commit, {PurePosixPath(entry.path): entry.size for entry in tree if isinstance(entry, RepoFile)}


def _fetch_unless_full(download: _Download, root: Path) -> Path | None:
    """Return None if the disk fills up. A network volume reports its cluster's free space, and not its own quota."""
    try:
        return _fetch(download, root)
    except Exception as error:
        if not is_disk_full(error):
            raise
        log.warning("The disk that holds %s is full", root)
        shutil.rmtree(_staging(download, root), ignore_errors=True)
        return None


@contextlib.contextmanager
def _download_lock(folder: Path, staging: Path) -> Iterator[None]:
    """Wait for the right to download into a folder. The bytes that another process fetches meanwhile are progress."""
    size = 0
    while True:
        with locked(folder.with_name(f".{folder.name}.lock"), wait=False) as acquired:
            if acquired:
                yield
                return
        time.sleep(_LOCK_POLL_SECONDS)
        previous_size = size
        size = total_size(staging)
        liveness.report_bytes(max(0, size - previous_size))


def _fetch(download: _Download, root: Path) -> Path:
    """Download into a staging folder, and rename that into place once it is complete."""
    part = download.part
    folder = download.folder(root)
    staging = _staging(download, root)
    with _download_lock(folder, staging):
        path = part.complete_path_in(folder)
        if path:  # another process fetched it during the wait for the lock
            return path
        log.info("Downloading %s from %s (%.2f GB)", part.name, download.origin, download.total_bytes / 1e9)
        staging.mkdir(exist_ok=True)
        with locked(staging, shared=True):
            fetched = download.fetch_into(staging)
        if part.complete_path_in(fetched):
            shutil.rmtree(folder, ignore_errors=True)
            fetched.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
        path = part.complete_path_in(folder)
        if path:
            return path
    raise JobError("weights", f"The {part.name} in {download.origin} is incomplete or damaged. Use another repo.")
