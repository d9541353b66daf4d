"""Downloading the parts that are missing.

huggingface_hub reads its settings when it is imported: call `tune_hub` before importing this.
"""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.hf_api import RepoFile

from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.files import atomic_write, locked, size_of
from lorapod.core.settings import Settings
from lorapod.hub.errors import hub_errors
from lorapod.hub.timeouts import commit_of
from lorapod.models import Source
from lorapod.weights import cache_dirs
from lorapod.weights.disk_space import roots_with_room
from lorapod.weights.resolve import Part

log = logging.getLogger(__name__)
_PARALLEL_FILES = 4
Listing = tuple[str, dict[PurePosixPath, int]]  # the commit, and each file's size


@dataclass(frozen=True)
class _Download:
    part: Part
    source: Source
    commit: str
    sizes: dict[str, int]

    def folder(self, root: Path) -> Path:
        return cache_dirs.download_folder(root, self.source.repo, self.part.unit(self.source))

    def staging(self, root: Path) -> Path:
        return self.folder(root).with_name(f".{self.folder(root).name}.partial")

    def bytes_left(self, root: Path) -> int:
        if self.part.whole_in(self.folder(root)):
            return 0
        return max(0, sum(self.sizes.values()) - size_of(self.staging(root)))


def download_missing(settings: Settings, parts: list[Part]) -> dict[str, Path]:
    """Every part's path. All repos are listed, and room is found, before the first byte is fetched."""
    listing = functools.cache(_list_repo)
    plan = {part.name: _choose(part, listing) for part in parts}
    paths = {name: path for name, path in plan.items() if isinstance(path, Path)}
    # Smallest first: a gated repo refuses at its first file, and should do so before the long wait.
    downloads = sorted((d for d in plan.values() if isinstance(d, _Download)), key=lambda d: sum(d.sizes.values()))
    if not downloads:
        return paths
    with contextlib.ExitStack() as held:
        held.enter_context(cache_dirs.in_use(settings, paths.values()))
        for root in roots_with_room(settings, lambda root: sum(d.bytes_left(root) for d in downloads)):
            while downloads and (path := _fetch_unless_full(downloads[0], root)):
                paths[downloads.pop(0).part.name] = path
                held.enter_context(cache_dirs.in_use(settings, [path]))
            if not downloads:
                return paths
    gigabytes = sum(sum(download.sizes.values()) for download in downloads) / 1e9
    raise JobError(
        "disk_full",
        f"The weights need {gigabytes:.1f} GB more, and none of "
        f"{', '.join(map(str, cache_dirs.download_roots(settings)))} "
        "is writable with that much room: give the worker a larger disk, a network volume or a cached model.",
    )


def _choose(part: Part, listing: Callable[[str], Listing]) -> Path | _Download:
    for origin in part.origins:
        if path := part.local(origin):
            return path
        for source in origin.sources if origin.may_download else ():
            commit, files = listing(source.repo)
            sizes = {path.name: size for path, size in files.items() if path.parent == PurePosixPath(source.folder)}
            if names := part.files_in(sizes):
                return _Download(part, source, commit, {name: sizes[name] for name in names})
        for note in origin.notes:  # so that the next job needs no network
            with contextlib.suppress(OSError):
                atomic_write(note, b"")
                break
    repos = " or ".join(source.repo for origin in part.origins for source in origin.sources)
    raise JobError(
        "weights",
        f"There is no {part.file or part.name} in {repos}: use a repo in diffusers' layout, with safetensors files.",
    )


def _list_repo(repo: str) -> Listing:
    with hub_errors(repo, "weights"):
        commit = commit_of(repo, "model", "main")
        tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
        return commit, {PurePosixPath(entry.path): entry.size for entry in tree if isinstance(entry, RepoFile)}


def _fetch_unless_full(download: _Download, root: Path) -> Path | None:
    """A network volume reports its cluster's free space, so its quota shows only while writing."""
    try:
        return _fetch(download, root)
    except Exception as error:
        if not is_disk_full(error):
            raise
        log.warning("%s is full", root)
        shutil.rmtree(download.staging(root), ignore_errors=True)
        return None


def _fetch(download: _Download, root: Path) -> Path:
    part, source = download.part, download.source
    folder, staging = download.folder(root), download.staging(root)

    def fetch_file(name: str) -> None:
        with hub_errors(source.repo, "weights"):
            hf_hub_download(source.repo, name, subfolder=source.folder, revision=download.commit, local_dir=staging)

    with locked(folder.with_name(f".{folder.name}.lock")):
        if path := part.whole_in(folder):  # another process fetched it while we waited
            return path
        log.info("Downloading %s from %s (%.2f GB)", part.name, source.repo, sum(download.sizes.values()) / 1e9)
        staging.mkdir(exist_ok=True)
        for torn in staging.rglob("*.incomplete"):  # finished files of a killed attempt are kept
            torn.unlink()
        with locked(staging, shared=True), ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            list(pool.map(fetch_file, download.sizes))
        if part.whole_in(staging / source.folder):
            shutil.rmtree(folder, ignore_errors=True)
            (staging / source.folder).rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
        if path := part.whole_in(folder):
            return path
    raise JobError("weights", f"The {part.name} in {source.repo} is incomplete or damaged: use another repo.")
