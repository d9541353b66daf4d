"""The task that fetches and unpacks a job's datasets. It runs in a child process, which a cancel kills."""

import glob
import logging
import shutil
from pathlib import Path

from pydantic import BaseModel

from lorapod.core import urls
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetBudget
from lorapod.core.settings import Settings, absolute_path
from lorapod.core.unicode import is_valid_unicode
from lorapod.data.media.images import is_picture
from lorapod.data.media.video import SUFFIXES as CLIP_SUFFIXES
from lorapod.data.media.video import is_clip
from lorapod.data.walk import is_litter, repeats_of
from lorapod.sources import archives
from lorapod.sources.folder import BudgetedFolder, SourceError

log = logging.getLogger("lorapod")
_PARQUET_SIGNATURE = b"PAR1"


class FetchTask(BaseModel):
    sources: dict[str, str]  # source -> what messages call it
    folder: Path
    inline: Path | None = None  # the source, if any, that is the folder written from `dataset_files`
    links: dict[str, dict[str, str]] = {}  # for a source that stands for a list: its links, by their file names


class FetchResult(BaseModel):
    """The outcome for one source: either its local folder, or a sentence that says why it could not be fetched."""

    folder: str | None = None
    problem: str | None = None
    missing: dict[str, str] = {}  # for a list of links: each file that failed -> what finishes "<file> ..."


def fetch_all(task: FetchTask) -> list[FetchResult]:
    """Fetch every source, and return one result for each, in order.

    A source that fails does not stop the others, so that the user learns of all problems at once.
    """
    settings = Settings.from_env()
    results = []
    for index, (source, title) in enumerate(task.sources.items()):
        is_inline = Path(source) == task.inline
        name = "dataset_files" if is_inline else title
        log.info("Fetching %s", name)
        work_folder = task.folder / str(index)
        try:
            if source in task.links:
                results.append(_fetch_links(task.links[source], work_folder, settings))
            else:
                results.append(FetchResult(folder=str(_fetch(source, work_folder, settings, is_inline=is_inline))))
        except SourceError as error:
            results.append(FetchResult(problem=f"{name} {error}."))
        except JobError as error:
            results.append(FetchResult(problem=f"{name}: {error}"))
    return results


def _fetch_links(links: dict[str, str], work_folder: Path, settings: Settings) -> FetchResult:
    from lorapod.sources import web

    shutil.rmtree(work_folder, ignore_errors=True)  # A worker that was killed may have left a longer list's files.
    folder = BudgetedFolder(work_folder / "fetched", DatasetBudget(settings.limits))
    by_path = {folder.root / name: link for name, link in links.items()}
    problems = web.download_all(by_path, folder.budget, allow_private=settings.allow_private_urls)
    missing = {path.name: f"has a link that {problem}" for path, problem in problems.items()}
    return FetchResult(folder=str(folder.root), missing=missing)


def is_only_loose_files(task: FetchTask) -> bool:
    """Tell whether the task has nothing to download or unpack, and so needs no process of its own."""
    if task.inline is None or list(task.sources) != [str(task.inline)]:
        return False
    return not any(archives.is_archive(path) or _is_parquet(path) for path in task.inline.rglob("*") if path.is_file())


def _fetch(source: str, work_folder: Path, settings: Settings, *, is_inline: bool) -> Path:
    """Download the source if it is remote, unpack it if it is packed, and return the dataset's folder."""
    scheme = urls.scheme_of(source)
    is_local_file = not scheme and not is_inline
    fetched = BudgetedFolder(Path(source) if is_inline else work_folder / "fetched", DatasetBudget(settings.limits))
    if scheme:
        _download(source, scheme, fetched, settings)
    files = [absolute_path(source)] if is_local_file else sorted(filter(Path.is_file, fetched.root.rglob("*")))

    unpacked = BudgetedFolder(work_folder / "unpacked", DatasetBudget(settings.limits))
    data_files = [path for path in files if path.suffix.lower() != ".md"]  # a README may lie beside the archives
    if _unpack_if_packed(data_files, unpacked):
        shutil.rmtree(fetched.root)
        return _without_wrappers(unpacked.root)
    if scheme in ("http", "https") and not (is_picture(str(files[0])) or is_clip(files[0])):
        raise SourceError("leads to a file that is not an archive, picture or clip. Link to a zip of the dataset")
    if is_local_file and (is_clip(files[0]) or files[0].suffix.lower() in CLIP_SUFFIXES):
        _copy_clip(files[0], fetched)
    elif is_local_file:
        raise SourceError(f"is a file, but not a zip or tar. To fix this, {Advice.GIVE_THE_FOLDER}")
    return _without_wrappers(fetched.root)


def _copy_clip(clip: Path, folder: BudgetedFolder) -> None:
    """Make a dataset of one clip, with the captions that lie beside it. A link could lead to a forbidden folder."""
    captions = [clip.with_suffix(".txt"), *clip.parent.glob(f"{glob.escape(clip.stem)}@*s*.txt")]  # its windows' too
    for path in [clip, *(path for path in captions if path != clip and path.is_file() and not path.is_symlink())]:
        with path.open("rb") as content:
            folder.write(path.name, content)


def _download(source: str, scheme: str, folder: BudgetedFolder, settings: Settings) -> None:
    """Download a remote source. Each scheme's library is slow to import, so only the one that is needed is imported."""
    if scheme in ("http", "https"):
        from lorapod.sources import web

        web.download(source, folder.root / "download.image", folder.budget, allow_private=settings.allow_private_urls)
    elif scheme == "s3":
        from lorapod.sources import s3

        s3.download(source, folder)
    elif scheme == "hf":
        from lorapod.sources import hub

        hub.download(source, folder)
    else:
        raise SourceError(f"starts with {scheme}://, which is not supported. Use http(s)://, s3://, hf:// or a path")


def _unpack_if_packed(files: list[Path], folder: BudgetedFolder) -> bool:
    """Unpack the files if they are all archives or all parquet tables, and return whether they were."""
    if not files:
        return False
    if all(map(archives.is_archive, files)):
        for path in files:
            destination = folder if len(files) == 1 else BudgetedFolder(folder.root / path.name, folder.budget)
            archives.unpack(path, destination)
        return True
    if all(map(_is_parquet, files)):
        from lorapod.sources import parquet

        parquet.unpack(files, folder)
        return True
    return False


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_PARQUET_SIGNATURE)) == _PARQUET_SIGNATURE


def _without_wrappers(folder: Path) -> Path:
    """Descend through folders that hold nothing but one folder.

    Stop above a folder whose name sets a repeat count, or is not UTF-8 and so cannot be written in a job file.
    """
    while True:
        children = [child for child in folder.iterdir() if not is_litter(child.name)]
        if len(children) != 1:
            return folder
        (child,) = children
        if not child.is_dir() or repeats_of(child.name) or not is_valid_unicode(child.name):
            return folder
        folder = child
