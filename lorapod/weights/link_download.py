"""Downloading a single file from a link into the weights cache."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from lorapod.core import urls
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.retries import TransientError
from lorapod.core.settings import Settings
from lorapod.formats.safetensors_header import HeaderError, read_header
from lorapod.sources import web
from lorapod.sources.folder import SourceError
from lorapod.sources.safetensors_header import SourceHeader, fetch_header
from lorapod.weights import link_cache
from lorapod.weights.cache_dirs import download_roots
from lorapod.weights.resolve import Link, Part
from lorapod.weights.single_file import check_header, naming_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinkDownload:
    part: Part
    link: Link
    total_bytes: int
    version: str | None
    allow_private: bool

    @property
    def origin(self) -> str:
        return urls.label(self.link.url)

    @property
    def key(self) -> str:
        return link_cache.content_key(self.link.url, self.version, self.total_bytes)

    def folder(self, root: Path) -> Path:
        return link_cache.content_folder(root, self.key)

    def fetch_into(self, staging: Path) -> Path:
        """Download the file, or the rest of it, and return the folder that holds it."""
        path = staging / link_cache.FILE_NAME
        with naming_file(self.link.url, SourceError):
            web.resume_download(self.link.url, path, self.total_bytes, self.version, allow_private=self.allow_private)
            try:
                read_header(path)
            except HeaderError:
                path.unlink()  # or the next attempt would resume from it
                raise
        self.remember(staging.parent.parent)
        return staging

    def remember(self, root: Path) -> None:
        """Note what the link leads to, so that a job can resume after the link has expired."""
        with contextlib.suppress(OSError):  # a volume may be read-only
            atomic_write(link_cache.pointer_file(root, self.link.url), self.key.encode())


def locate_link(settings: Settings, part: Part, link: Link) -> Path | LinkDownload:
    """Return the file's path on this machine, or else its download. The link is asked whether its file has changed."""
    last_copy = part.find()

    def fetch() -> SourceHeader:
        try:
            return fetch_header(link.url, hub_token=None, allow_private=settings.allow_private_urls)
        except web.UnreachableLinkError as error:
            if last_copy:
                raise
            raise TransientError(error) from None

    try:
        with naming_file(link.url, SourceError):
            fetched = web.RETRIES.call(fetch)
    except JobError as error:
        if last_copy is None:
            raise
        log.warning("%s The copy that was downloaded from it earlier is used.", error)
        return last_copy
    with naming_file(link.url):
        check_header(link.model, fetched.header, link.url)
    download = LinkDownload(part, link, fetched.header.file_bytes, fetched.version, settings.allow_private_urls)
    for root in download_roots(settings):
        path = part.complete_path_in(download.folder(root))
        if path:
            download.remember(root)
            return path
    return download
