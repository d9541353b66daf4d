"""Fetching a LoRA to start from, as a process of its own that a cancel can kill."""

import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel

from lorapod.core import urls
from lorapod.core.errors import JobError
from lorapod.core.limits import Budget
from lorapod.core.settings import Settings
from lorapod.process.subtask import run_child
from lorapod.sources import web
from lorapod.sources.folder import Folder, SourceError

ORDER_VARIABLE = "LORAPOD_LORAS"  # not an argument or a file, where a signed link could be seen
_HUB_FILE = re.compile(r"(?i:hf)://([\w.-]+/[\w.-]+)(?:@([^/]+))?/(.+)")


class LoraFetchTask(BaseModel):
    links: list[str]
    folder: Path


def _fetch(link: str, folder: Folder, settings: Settings) -> Path:
    """The file keeps its name, which says which of Wan 2.2's experts it is for."""
    scheme = urls.scheme_of(link)
    if scheme in ("http", "https"):
        name = re.search(r"(\w[\w.-]{0,200}\.safetensors)$", link.partition("?")[0].strip(), re.ASCII)
        path = folder.root / (name[1] if name else "lora.safetensors")
        web.download(link, path, folder.budget, allow_private=settings.allow_private_urls)
        return path
    if scheme == "s3":
        from lorapod.sources import s3

        s3.download(link, folder, single=True)
        return next(folder.root.iterdir())
    if match := _HUB_FILE.fullmatch(link.strip()):
        from huggingface_hub import hf_hub_download

        from lorapod.hub.errors import hub_errors

        with hub_errors(match[1], "weights"):
            return Path(
                hf_hub_download(match[1], match[3], revision=unquote(match[2] or "main"), local_dir=folder.root)
            )
    raise SourceError("is not a LoRA's file: use a path, an http(s):// link, s3://bucket/key or hf://owner/repo/file")


def _main() -> dict[str, Path]:
    order, settings, found = LoraFetchTask.model_validate_json(os.environ.pop(ORDER_VARIABLE)), Settings.from_env(), {}
    for index, link in enumerate(order.links):
        try:
            found[str(index)] = _fetch(link, Folder(order.folder / str(index), Budget(settings.limits)), settings)
        except SourceError as error:
            raise JobError("weights", f"pretrained_lora_path ({urls.label(link)}) {error}.") from None
    return found


if __name__ == "__main__":
    sys.exit(run_child(_main, "weights"))
