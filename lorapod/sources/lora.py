"""The task that downloads the LoRAs that a job starts from. It runs in a child process, which a cancel kills."""

import contextlib
import re
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel

from lorapod.core import urls
from lorapod.core.limits import DatasetBudget
from lorapod.core.settings import Settings
from lorapod.formats.lora_file import source_name, starting_error
from lorapod.formats.peft_config import PEFT_CONFIG, PEFT_WEIGHTS
from lorapod.sources.folder import BudgetedFolder, SourceError

_HUB_FILE = re.compile(r"(?i:hf)://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
_FILE_NAME = re.compile(r"\w[\w.-]{0,200}\.safetensors$", re.ASCII)


class LoraFetchTask(BaseModel):
    links: list[str]
    folder: Path


def fetch_loras(task: LoraFetchTask) -> list[Path]:
    """Download the LoRAs, and return their paths in the order of the links."""
    settings = Settings.from_env()
    paths = []
    for index, link in enumerate(task.links):
        folder = BudgetedFolder(task.folder / str(index), DatasetBudget(settings.limits))
        try:
            paths.append(download_one_file(link, folder, settings, "lora.safetensors"))
        except SourceError as error:
            raise starting_error(source_name(link), str(error)) from None
    return paths


def download_one_file(link: str, folder: BudgetedFolder, settings: Settings, default_name: str) -> Path:
    """Download a file and return its path. A LoRA keeps its file name, which says which Wan 2.2 expert it is for.

    Each scheme's library is slow to import, so only the one that is needed is imported.
    """
    scheme = urls.scheme_of(link)
    if scheme in ("http", "https"):
        from lorapod.sources import web

        name = _FILE_NAME.search(link.partition("?")[0].strip())
        path = folder.root / (name[0] if name else default_name)
        web.download(link, path, folder.budget, allow_private=settings.allow_private_urls)
        return path
    if scheme == "s3":
        from lorapod.sources import s3

        s3.download(link, folder, single_object=True)
        return next(folder.root.iterdir())
    hub_file = _HUB_FILE.fullmatch(link.strip())
    if hub_file:
        return _download_from_hub(hub_file["repo"], unquote(hub_file["revision"] or "main"), hub_file["path"], folder)
    raise SourceError(
        "does not point to one file. Use a path, an http(s):// link, s3://bucket/key or hf://owner/repo/file"
    )


def _download_from_hub(repo: str, revision: str, name: str, folder: BudgetedFolder) -> Path:
    """Download a repo's file. PEFT keeps a LoRA's alpha in a second file, which is put beside it."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    from lorapod.hub.errors import hub_errors
    from lorapod.process.hub_download import download_file

    with hub_errors(repo, "weights"):
        path = download_file(repo, name, revision=revision, folder=folder.root)
        if path.name == PEFT_WEIGHTS:
            with contextlib.suppress(RemoteEntryNotFoundError):
                download_file(
                    repo, name.removesuffix(PEFT_WEIGHTS) + PEFT_CONFIG, revision=revision, folder=folder.root
                )
    return path
