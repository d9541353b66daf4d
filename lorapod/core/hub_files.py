"""The ways in which users name a model repo on the Hugging Face Hub, or one file in it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, unquote

from lorapod.core.settings import absolute_path

MAIN = "main"
# Formats that lorapod cannot read are among these, so that they are refused by their real cause.
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")
_REPO = r"(?P<repo>(?!(?:datasets|spaces|buckets)/)\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_PAGE = re.compile(
    rf"(?i:https?://(?:www\.)?(?:huggingface\.co|hf\.co))/{_REPO}"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>refs/pr/\d+|[^/?#]+)(?:/(?P<path>[^?#]*))?)?/?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII,
)
_HF_LINK = re.compile(rf"(?i:hf)://{_REPO}(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*))?", re.ASCII)
_SHORT = re.compile(rf"{_REPO}/(?P<path>.+)", re.ASCII)


@dataclass(frozen=True)
class HubFile:
    repo: str
    path: str
    revision: str = MAIN

    def __str__(self) -> str:
        """Return a name that `hub_file_of` reads as this file."""
        if self.revision == MAIN and self.path.lower().endswith(WEIGHT_SUFFIXES):
            return f"{self.repo}/{self.path}"
        return f"hf://{self.repo}@{quote(self.revision, safe='')}/{self.path}"


def hub_file_of(source: str) -> HubFile | None:
    """Read `owner/repo/file`, `hf://owner/repo[@revision]/file`, or the address of a file's page or download."""
    named = _parse_link(source)
    short = _SHORT.fullmatch(source)
    if short and source.lower().endswith(WEIGHT_SUFFIXES) and not os.path.lexists(absolute_path(source)):
        named = HubFile(short["repo"], short["path"])
    if named and named.path and ".." not in named.path.split("/"):
        return named
    return None


def without_hub_address(source: str) -> str:
    """Shorten the address of a repo to `owner/repo`, and that of a file to its name. Return all else unchanged."""
    named = _parse_link(source)
    if named is None:
        return source
    if named.path:
        return str(named)
    return named.repo if named.revision == MAIN else source


def _parse_link(source: str) -> HubFile | None:
    """Return what a link to the Hub names. The path is empty for a whole repo."""
    page = _PAGE.fullmatch(source.strip())
    if page:
        shown = parse_qs(page["query"] or "").get("show_file_info", [unquote(page["path"] or "")])
        return HubFile(page["repo"], shown[0], unquote(page["revision"] or MAIN))
    link = _HF_LINK.fullmatch(source.strip())
    if link:
        return HubFile(link["repo"], link["path"] or "", unquote(link["revision"] or MAIN))
    return None
