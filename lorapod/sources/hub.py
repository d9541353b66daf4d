"""`hf://[datasets/]owner/repo[@revision][/path]`: a dataset repo on the Hugging Face Hub."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from urllib.parse import unquote

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.hf_api import RepoFile

from lorapod.hub.errors import hub_errors
from lorapod.hub.timeouts import commit_of
from lorapod.sources.folder import Folder, SourceError

_SOURCE = re.compile(r"(?i:hf)://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_HELD_OUT = "test|val|valid|validation|dev|eval"
_THREADS = 8


def download(source: str, folder: Folder) -> None:
    if not (match := _SOURCE.fullmatch(source.strip())):
        raise SourceError("is not a dataset repo: write it as hf://owner/repo, with a /folder or /file if need be")
    repo, inner, api = match[1], PurePosixPath(match[3] or ""), HfApi()
    with hub_errors(repo, "dataset"):
        commit = commit_of(repo, "dataset", unquote(match[2] or "main"))
        sizes = {}
        for entry in api.list_repo_tree(repo, repo_type="dataset", recursive=True, revision=commit):
            if isinstance(entry, RepoFile) and PurePosixPath(entry.path).is_relative_to(inner):
                sizes[PurePosixPath(entry.path)] = entry.size
                folder.budget.check(files=len(sizes))
    wanted = _training_files(list(sizes), inner)
    if not wanted:
        raise SourceError("has no such file or folder: check the path")
    folder.budget.spend(files=len(wanted), size=sum(sizes[path] for path in wanted))
    places = {path: folder.place(path.name if path == inner else str(path.relative_to(inner))) for path in wanted}
    staging = folder.root / ".staging"

    def fetch(path: PurePosixPath) -> None:
        if place := places[path]:
            with hub_errors(repo, "dataset"):
                fetched = hf_hub_download(repo, str(path), repo_type="dataset", revision=commit, local_dir=staging)
            shutil.move(fetched, place)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fetch, wanted))
    shutil.rmtree(staging, ignore_errors=True)


def _training_files(paths: list[PurePosixPath], inner: PurePosixPath) -> list[PurePosixPath]:
    """The parquet files of pictures, if there are any; and of a repo with splits, not the held-out ones."""
    tables = [path for path in paths if path.suffix == ".parquet" and path.stem != "metadata"]
    names = {path: str(path.relative_to(inner)) for path in tables or paths}
    ending = "[-_./]" if tables else "/"
    if not any(re.search(f"(^|/)train{ending}", name) for name in names.values()):
        return list(names)
    return [path for path, name in names.items() if not re.search(f"(^|/)({_HELD_OUT}){ending}", name)]
