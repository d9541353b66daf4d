"""Downloading an http(s) link, going on from where a dropped connection left off."""

import base64
import contextlib
import http.client
import logging
import re
import socket
import string
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import lorapod
from lorapod.core import urls
from lorapod.core.errors import is_disk_full
from lorapod.core.limits import Budget
from lorapod.sources.folder import SourceError

log = logging.getLogger(__name__)
RETRY_SECONDS = (0.2, 1, 3, 8)  # between attempts that get no further than an earlier one
_TIMEOUT_SECONDS = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_SHARE_IT = "share the file so that anyone with the link can download it, or make a new signed link"
_PAGE = re.compile(rb"\s*(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<(!doctype html|html|head|body|script|meta)", re.I | re.S)


def direct_link(url: str) -> str:
    """A Dropbox or Google Drive share link shows a page; this is the link to its file."""
    parts = urlsplit(url)
    host, query = (parts.hostname or "").removeprefix("www."), dict(parse_qsl(parts.query))
    if host == "dropbox.com":
        query.pop("raw", None)
        return parts._replace(query=urlencode(query | {"dl": "1"})).geturl()
    if host in ("drive.google.com", "docs.google.com"):
        if "/folders/" in parts.path:
            raise SourceError("is a Google Drive folder, which has no download link: share a zip of it instead")
        if file := next(iter(re.findall(r"/d/([\w-]+)", parts.path)), query.get("id")):
            # `confirm` passes the page that says that a large file was not scanned for viruses.
            kept = {key: query[key] for key in ("resourcekey",) if key in query}
            download = urlencode({"id": file, "export": "download", "confirm": "t", **kept})
            return f"https://drive.usercontent.google.com/download?{download}"
    return url


def download(url: str, path: Path, budget: Budget, *, allow_private: bool) -> None:
    opener = _opener(allow_private)
    with path.open("w+b") as file:
        transfer, furthest, waits = _Transfer(file, budget), 0, iter(RETRY_SECONDS)
        while cause := _attempt(opener, url, transfer):
            if file.tell() > furthest:
                furthest, waits = file.tell(), iter(RETRY_SECONDS)
            if (wait := next(waits, None)) is None:
                raise SourceError(f"could not be downloaded ({cause}): check the link, and send the job again")
            log.info("The download broke off at %d bytes (%s); trying again", file.tell(), cause)
            time.sleep(wait)
        file.seek(0)
        if _PAGE.match(file.read(4096).removeprefix(b"\xef\xbb\xbf")):
            raise SourceError(f"gives a web page, such as a login page, and not a file: {_SHARE_IT}")


class _Transfer:
    def __init__(self, file: BinaryIO, budget: Budget) -> None:
        self._file, self._budget = file, budget
        self._version: str | None = None

    def headers(self) -> dict[str, str]:
        """If the file has changed meanwhile, If-Range makes the server send all of the new one."""
        if not self._file.tell():
            return {}
        return {"Range": f"bytes={self._file.tell()}-"} | ({"If-Range": self._version} if self._version else {})

    def receive(self, reply: http.client.HTTPResponse) -> None:
        part = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", reply.headers.get("Content-Range", ""))
        if reply.status == http.client.PARTIAL_CONTENT and part and int(part[1]) <= self._file.tell():
            start, total = int(part[1]), None if part[2] == "*" else int(part[2])
        elif reply.status == http.client.OK:
            start, total = 0, reply.length
            tag = reply.headers.get("ETag", "W/")
            self._version = reply.headers.get("Last-Modified") if tag.startswith("W/") else tag
        else:
            raise SourceError(f"answered HTTP {reply.status} and no file: check the link")
        self._budget.check(size=total or 0)
        self._file.seek(start)
        self._file.truncate()
        while chunk := reply.read1(2**20):
            self._file.write(chunk)
            self._budget.check(size=self._file.tell())
        if reply.length or self._file.tell() < (total or 0):
            raise http.client.IncompleteRead(b"")


def _attempt(opener: urllib.request.OpenerDirector, url: str, transfer: _Transfer) -> str | None:
    """None once the file is whole, else a cause that may pass. No message of a library's is repeated, as
    it may quote the link."""
    try:
        with opener.open(_request(url, transfer.headers()), timeout=_TIMEOUT_SECONDS) as reply:
            transfer.receive(reply)
    except urllib.error.HTTPError as error:
        if error.code in _PASSING_STATUSES:
            return f"HTTP {error.code}"
        if error.code in (400, 401, 403):
            raise SourceError(f"needs a login or has expired (HTTP {error.code}): {_SHARE_IT}") from None
        raise SourceError(f"leads to no file (HTTP {error.code}): check the link") from None
    except (ValueError, http.client.InvalidURL) as error:
        if isinstance(error, OSError):
            return type(error).__name__
        raise SourceError("is not a valid link: copy it again") from None
    except (OSError, http.client.HTTPException) as error:
        if is_disk_full(error):
            raise
        reason = getattr(error, "reason", error)
        if isinstance(reason, str):
            raise SourceError("leads to an address that is not http or https: use a direct link") from None
        return getattr(reason, "strerror", None) or type(reason).__name__
    return None


def _request(url: str, headers: dict[str, str]) -> urllib.request.Request:
    parts = urlsplit(direct_link(url.strip()))
    # Only what cannot be sent is escaped, since a signature covers the exact text.
    path, query = (quote(text, safe=string.punctuation) for text in (parts.path, parts.query))
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query=query, fragment="")
    request = urllib.request.Request(
        plain.geturl(), headers={"User-Agent": f"lorapod/{lorapod.__version__}", **headers}
    )
    if parts.username:
        login = base64.b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {login}")
    return request


def _connect_to_public(address: tuple[str, int], timeout: float, source: object = None) -> socket.socket:
    """Connects to the very addresses that were checked, so that a name cannot change in between."""
    host, port = address
    found = [str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not all(map(urls.is_public, found)):
        raise SourceError(
            "leads to a loopback, private or link-local address: use a public link, or set the worker's "
            "LORAPOD_ALLOW_PRIVATE_URLS=1"
        )
    for ip in found[:-1]:
        with contextlib.suppress(OSError):
            return socket.create_connection((ip, port), timeout)
    return socket.create_connection((found[-1], port), timeout)


class _Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Every hop of a redirect opens its connection here."""

    def __init__(self, allow_private: bool) -> None:
        urllib.request.HTTPSHandler.__init__(self)
        self._allow_private = allow_private

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> http.client.HTTPResponse:
        def connection(*args: Any, **kwargs: Any) -> Any:
            made = http_class(*args, **kwargs)
            if not self._allow_private:
                made._create_connection = _connect_to_public
            return made

        return super().do_open(connection, req, **options)


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.request.Request, fp: Any, *args: Any) -> urllib.request.Request | None:
        fp.close()  # or urllib reads the redirect's body into memory, however long it is
        return super().redirect_request(req, fp, *args)


def _opener(allow_private: bool) -> urllib.request.OpenerDirector:
    """With no handler for files, FTP or proxies, each of which would get around the address check."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        _Handler(allow_private),
        urllib.request.HTTPCookieProcessor(),
        _Redirects(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.UnknownHandler(),
    ):
        opener.add_handler(handler)
    return opener
