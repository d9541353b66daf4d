"""Reading the header of a safetensors file at a path, a link or on the Hub, without downloading the file."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

import httpx2

from lorapod.core import urls
from lorapod.core.hub_files import HubFile, hub_file_of
from lorapod.core.settings import absolute_path
from lorapod.formats.safetensors_header import Header, header_bytes, parse_header, read_header
from lorapod.hub.lookups import hub_url
from lorapod.sources import web
from lorapod.sources.folder import SourceError

_FIRST_BYTES = 2**20  # nearly every header is shorter, so one request is enough
_HUB_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class SourceHeader:
    header: Header
    version: str | None  # a remote file's ETag or date


def fetch_header(source: str, *, hub_token: str | None, allow_private: bool) -> SourceHeader:
    """Read the header of a path, an http(s) link or a Hub file. Only the Hub is sent the token.

    Raises:
        HeaderError: If the file is no complete safetensors file.
        UnreachableLinkError: If it cannot be read now, or not with this token, so that nothing is known about it.
        SourceError: If the source is wrong.
    """
    hub_file = hub_file_of(source)
    if hub_file:
        return _remote_header(partial(_read_hub_start, hub_file, hub_token))
    if urls.scheme_of(source) in ("http", "https"):
        return _remote_header(partial(web.read_start, source, allow_private=allow_private))
    if urls.is_link(source):
        raise SourceError("is no link to a file. Use a path, owner/repo/file, or an http(s) link such as a signed one")
    return SourceHeader(read_header(absolute_path(source)), None)


def _remote_header(read_start: Callable[[int], web.FileStart]) -> SourceHeader:
    start = read_start(_FIRST_BYTES)
    count = header_bytes(start.data)
    if count > _FIRST_BYTES:
        start = read_start(count)
    return SourceHeader(parse_header(start.data, start.total_bytes), start.version)


def _read_hub_start(file: HubFile, token: str | None, count: int) -> web.FileStart:
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        raise web.UnreachableLinkError("cannot be read, because HF_HUB_OFFLINE is set")
    urls.silence_http_logs()  # the Hub redirects to a signed link
    url = f"{hub_url()}/{file.repo}/resolve/{quote(file.revision, safe='')}/{quote(file.path)}"
    headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    if token:
        headers["Authorization"] = f"Bearer {token.strip()}"  # httpx drops it at a redirect to another host
    try:
        with httpx2.Client(timeout=_HUB_TIMEOUT_SECONDS, follow_redirects=True) as client:
            reply = client.send(client.build_request("GET", url, headers=headers), stream=True)
            with contextlib.closing(reply):
                if reply.headers.get("X-Error-Code") in ("EntryNotFound", "RevisionNotFound"):
                    raise SourceError(f"is not a file on this machine or in {file.repo}. Correct its name")
                if not reply.is_success:
                    raise web.UnreachableLinkError(f"cannot be read from the Hub (HTTP {reply.status_code})")
                return web.start_of(reply, count)
    except (httpx2.HTTPError, ValueError) as error:
        raise web.UnreachableLinkError(f"cannot be read from the Hub ({type(error).__name__})") from None
