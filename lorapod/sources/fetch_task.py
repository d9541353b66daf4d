"""Fetching and unpacking, as a process of its own that a cancel can kill."""

import logging
import os
import shutil
import sys
from pathlib import Path

from pydantic import BaseModel

from lorapod.core import urls
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.limits import Budget
from lorapod.core.settings import Settings, absolute
from lorapod.data.images import is_picture
from lorapod.data.video import is_clip
from lorapod.data.walk import is_litter, repeats_of
from lorapod.process.subtask import run_child
from lorapod.sources import archives, web
from lorapod.sources.folder import Folder, SourceError

log = logging.getLogger("lorapod")
ORDER_VARIABLE = "LORAPOD_SOURCES"  # not an argument or a file, where a signed link could be seen


class FetchTask(BaseModel):
    sources: dict[str, str]  # source -> what messages call it
    folder: Path
    inline: Path | None = None  # a source that is a folder of ours, written from `dataset_files`


def fetch_all(order: FetchTask, settings: Settings) -> dict[str, Path]:
    """Each source's folder, or else a file that says what is wrong with it, so that the others are still checked."""
    found = {}
    for index, (source, title) in enumerate(order.sources.items()):
        is_inline, work = Path(source) == order.inline, order.folder / str(index)
        what = "dataset_files" if is_inline else title
        try:
            log.info("Fetching %s", what)
            found[source] = _fetch(source, work, settings, is_inline=is_inline)
        except (SourceError, JobError) as error:
            problem = f"{what} {error}." if isinstance(error, SourceError) else f"{what}: {error}"
            found[source] = work / "problem.txt"
            atomic_write(found[source], problem.encode(errors="replace"))
    return found


def _fetch(source: str, work: Path, settings: Settings, *, is_inline: bool) -> Path:
    scheme = urls.scheme_of(source)
    fetched = Folder(Path(source) if is_inline else work / "fetched", Budget(settings.limits))
    if scheme in ("http", "https"):
        web.download(source, fetched.root / "download.image", fetched.budget, allow_private=settings.allow_private_urls)
    elif scheme == "s3":
        from lorapod.sources import s3

        s3.download(source, fetched)
    elif scheme == "hf":
        from lorapod.sources import hub

        hub.download(source, fetched)
    elif scheme:
        raise SourceError(f"starts with {scheme}://, which is not supported: use http(s)://, s3://, hf:// or a path")
    is_local = not (scheme or is_inline)
    files = [absolute(source)] if is_local else sorted(path for path in fetched.root.rglob("*") if path.is_file())
    unpacked = Folder(work / "unpacked", Budget(settings.limits))
    if _unpack([path for path in files if path.suffix.lower() != ".md"], unpacked):
        shutil.rmtree(fetched.root)
        return _without_wrappers(unpacked.root)
    if scheme in ("http", "https") and not (is_picture(str(files[0])) or is_clip(files[0])):
        raise SourceError("gives a file that is no archive, picture or clip: link to a zip of the dataset")
    if is_local:
        raise SourceError(f"is a file, but not a zip or tar: {Advice.GIVE_THE_FOLDER}")
    return _without_wrappers(fetched.root)


def _unpack(files: list[Path], folder: Folder) -> bool:
    """If the files are all archives, or all parquet tables."""
    if files and all(map(archives.is_archive, files)):
        for path in files:
            archives.unpack(path, folder if len(files) == 1 else Folder(folder.root / path.name, folder.budget))
        return True
    if files and all(_starts_with(path, b"PAR1") for path in files):
        from lorapod.sources import parquet

        parquet.unpack(files, folder)
        return True
    return False


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _without_wrappers(folder: Path) -> Path:
    """Go down through folders that hold nothing but one folder, unless its name means something."""
    while True:
        children = [child for child in folder.iterdir() if not is_litter(child.name)]
        if len(children) != 1 or not children[0].is_dir() or repeats_of(children[0].name):
            return folder
        folder = children[0]


def _main() -> dict[str, Path]:
    found = fetch_all(FetchTask.model_validate_json(os.environ.pop(ORDER_VARIABLE)), Settings.from_env())
    return {str(index): path for index, path in enumerate(found.values())}


if __name__ == "__main__":
    sys.exit(run_child(_main, "dataset"))
