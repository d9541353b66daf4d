"""Downloading an http(s) link, with resumption after a dropped connection."""

import contextlib
import logging
import os
import re
import ssl
import string
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import parse_qsl, quote, unquote, urlencode, urljoin, urlsplit

import httpx2

import lorapod
from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.limits import DatasetBudget
from lorapod.core.retries import RetryPolicy, TransientError
from lorapod.core.urls import silence_http_logs
from lorapod.process import liveness
from lorapod.sources.folder import SourceError
from lorapod.sources.public_transport import PublicOnlyTransport
from lorapod.stores.base import causes

log = logging.getLogger(__name__)
RETRIES = RetryPolicy(first_pause=0.8, longest_pause=8, tries=5)  # it starts afresh whenever a try makes progress
_TIMEOUT_SECONDS = 60
_MAX_REDIRECTS = 10
_PARALLEL_DOWNLOADS = 8
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_SHARING_ADVICE = "Share the file so that anyone with the link can download it, or make a new signed link"
_CONTENT_RANGE = re.compile(r"bytes (?P<start>\d+)-\d+/(?:(?P<total>\d+)|\*)")
_WEB_PAGE = re.compile(
    rb"\s*(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<(!doctype html|html|head|body|script|meta)", re.IGNORECASE | re.DOTALL
)
_UTF8_MARK = b"\xef\xbb\xbf"


class _InterruptedDownloadError(Exception):
    """A try that failed for a temporary cause. The text names that cause, and never quotes the link."""


class UnreachableLinkError(SourceError):
    """A source that could not be read this time, which does not show that it is wrong."""


@dataclass(frozen=True)
class FileStart:
    """The first bytes of a remote file."""

    data: bytes
    total_bytes: int | None  # None if the server does not tell
    version: str | None  # the file's ETag or date


def direct_link(url: str) -> str:
    """Return the link to the file behind a Dropbox or Google Drive share link. Other links are returned unchanged."""
    parts = urlsplit(url)
    host = (parts.hostname or "").removeprefix("www.")
    query = dict(parse_qsl(parts.query))
    if host == "dropbox.com":
        query.pop("raw", None)
        return parts._replace(query=urlencode(query | {"dl": "1"})).geturl()
    if host in ("drive.google.com", "docs.google.com"):
        return _drive_link(parts.path, query) or url
    return url


def _drive_link(path: str, query: dict[str, str]) -> str | None:
    if "/folders/" in path:
        raise SourceError("is a Google Drive folder, which has no download link. Share a zip of the folder instead")
    id_in_path = re.search(r"/d/([\w-]+)", path)
    file_id = id_in_path[1] if id_in_path else query.get("id")
    if not file_id:
        return None
    # `confirm` skips the page which says that a large file was not scanned for viruses.
    download_query = {"id": file_id, "export": "download", "confirm": "t"}
    if "resourcekey" in query:
        download_query["resourcekey"] = query["resourcekey"]
    return f"https://drive.usercontent.google.com/download?{urlencode(download_query)}"


def download(url: str, path: Path, budget: DatasetBudget, *, allow_private: bool) -> None:
    """Download a link to `path`. Private addresses are refused, also after a redirect, unless `allow_private`."""
    with _new_client(allow_private) as client:
        _download_file(client, url, path, lambda size: budget.check(size=size))


def download_all(links: Mapping[Path, str], budget: DatasetBudget, *, allow_private: bool) -> dict[Path, str]:
    """Download each link to its path, several at once, as `download` does. Raise if together they exceed the budget.

    Return the problem of each link that failed, in the words of a SourceError. No file is left at its path.
    """
    budget.spend(files=len(links))
    sizes = _SharedSizes(budget)
    problems: dict[Path, str] = {}

    def download_one(path: Path) -> None:
        try:
            sizes.grow(path, 0)
            _download_file(client, links[path], path, lambda size: sizes.grow(path, size))
        except SourceError as error:
            problems[path] = str(error)
            path.unlink()
            liveness.report_work()

    with _new_client(allow_private) as client, ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download_one, links))
    return problems


class _SharedSizes:
    """The sizes of files that several threads download within one budget."""

    def __init__(self, budget: DatasetBudget) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._sizes: dict[Path, int] = {}
        self._exceeded: JobError | None = None

    def grow(self, path: Path, size: int) -> None:
        """Charge the budget for a file's new size. Once it is exceeded, this raises for every file."""
        with self._lock:
            if self._exceeded:
                raise self._exceeded
            charged = self._sizes.get(path, 0)
            self._sizes[path] = max(size, charged)
            try:
                self._budget.spend(size=self._sizes[path] - charged)
            except JobError as error:
                self._exceeded = error
                raise


def _download_file(client: httpx2.Client, url: str, path: Path, check_size: Callable[[int], None]) -> None:
    with path.open("w+b") as file:
        _LinkDownload(client, url, file, check_size).finish()
        file.seek(0)
        if _WEB_PAGE.match(file.read(4096).removeprefix(_UTF8_MARK)):
            raise SourceError(f"leads to a web page, such as a login page, instead of a file. {_SHARING_ADVICE}")


def resume_download(url: str, path: Path, size: int, version: str | None, *, allow_private: bool) -> None:
    """Download a file of a known size. If it has a `version`, the part of it that `path` holds already is kept."""

    def check_size(reached: int) -> None:
        if reached > size:
            raise SourceError("is longer than its header says, or has changed. Send the job again")

    can_resume = version and path.exists() and path.stat().st_size <= size
    with _new_client(allow_private) as client, path.open("r+b" if can_resume else "wb") as file:
        file.seek(0, os.SEEK_END)
        if file.tell() < size:
            _LinkDownload(client, url, file, check_size, version).finish()


def read_start(url: str, count: int, *, allow_private: bool) -> FileStart:
    """Read at most `count` bytes of a link, in one try. The same addresses are refused as in `download`."""
    try:
        with _new_client(allow_private) as client, _without_library_messages():
            reply = _get(client, direct_link(url.strip()), {"Range": f"bytes=0-{count - 1}"})
            with contextlib.closing(reply):
                _check_status(reply)
                return start_of(reply, count)
    except _InterruptedDownloadError as cause:
        raise UnreachableLinkError(f"could not be read ({cause}). Check the link, and send the job again") from None


def start_of(reply: httpx2.Response, count: int) -> FileStart:
    """Read the reply to a request for a file's first bytes. If the server sends all of the file, the rest is left."""
    data = bytearray()
    for chunk in reply.iter_raw():
        data += chunk
        if len(data) >= count:
            break
    part = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    total = int(part["total"] or 0) if part else _announced_size(reply)
    return FileStart(bytes(data[:count]), total or None, _version_of(reply))


@contextlib.contextmanager
def _without_library_messages() -> Iterator[None]:
    """Translate the errors of a request. No library's message is passed on, as it may quote the link."""
    try:
        yield
    except (OSError, httpx2.HTTPError) as error:
        if is_disk_full(error):
            raise
        raise _InterruptedDownloadError(_cause_of(error)) from None
    except (ValueError, OverflowError, httpx2.InvalidURL):
        raise SourceError("is not a valid link. Copy the link again") from None


def _new_client(allow_private: bool) -> httpx2.Client:
    silence_http_logs()
    tls = ssl.create_default_context()
    return httpx2.Client(
        transport=httpx2.HTTPTransport(verify=tls) if allow_private else PublicOnlyTransport(tls),
        trust_env=False,  # a proxy would get around the address check
        timeout=_TIMEOUT_SECONDS,
        # The budget and the Range header count the bytes of the file, so they must arrive uncompressed.
        headers={"User-Agent": f"lorapod/{lorapod.__version__}", "Accept-Encoding": "identity", "Connection": "close"},
    )


class _LinkDownload:
    """The state of one download, which lasts over all its tries."""

    def __init__(
        self,
        client: httpx2.Client,
        url: str,
        file: BinaryIO,
        check_size: Callable[[int], None],
        version: str | None = None,
    ) -> None:
        self._is_complete = False
        self._client = client
        self._url = url
        self._file = file
        self._check_size = check_size
        self._version = version  # the file's ETag or date
        self._most_bytes = 0  # that any try has reached

    def finish(self) -> None:
        while not self._is_complete:
            RETRIES.call(self._advance)
        liveness.report_work()

    def _advance(self) -> None:
        """Try once to get the rest of the file. Raise TransientError if it got no further than an earlier try."""
        try:
            self._request_rest()
        except _InterruptedDownloadError as cause:
            size = self._file.tell()
            log.info("The download was interrupted at %d bytes (%s)", size, cause)
            if size <= self._most_bytes:
                failure = SourceError(f"could not be downloaded ({cause}). Check the link, and send the job again")
                raise TransientError(failure) from None
            self._most_bytes = size
        else:
            self._is_complete = True

    def _request_rest(self) -> None:
        with _without_library_messages():
            reply = _get(self._client, direct_link(self._url.strip()), self._range_headers())
            with contextlib.closing(reply):
                _check_status(reply)
                self._write(reply)

    def _range_headers(self) -> dict[str, str]:
        headers = {}
        if self._file.tell():
            headers["Range"] = f"bytes={self._file.tell()}-"
            if self._version:
                headers["If-Range"] = self._version  # if the file has changed, the server sends all of the new one
        return headers

    def _write(self, reply: httpx2.Response) -> None:
        part = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if reply.status_code == httpx2.codes.PARTIAL_CONTENT and part and int(part["start"]) <= self._file.tell():
            start = int(part["start"])
            total = int(part["total"] or 0)
        elif reply.status_code == httpx2.codes.OK:
            start = 0
            total = _announced_size(reply)
            self._version = _version_of(reply)
        else:
            raise SourceError(f"answered with HTTP {reply.status_code} instead of a file. Check the link")
        self._check_size(total)
        self._file.seek(start)
        self._file.truncate()
        for chunk in reply.iter_raw():
            self._file.write(chunk)
            liveness.report_bytes(len(chunk))
            self._check_size(self._file.tell())
        if self._file.tell() < total:
            raise _InterruptedDownloadError("IncompleteRead")


def _get(client: httpx2.Client, url: str, headers: dict[str, str]) -> httpx2.Response:
    """Follow redirects and return the last reply, with its body unread.

    httpx could follow them too, but it reads the body of each redirect into memory, however long that is.
    """
    reply = _send(client, url, headers)
    for _ in range(_MAX_REDIRECTS):
        if not reply.has_redirect_location:
            break
        reply.close()
        location = _escaped(reply.headers["Location"], reply.headers.encoding)
        url = urljoin(_without_login(url), location)
        reply = _send(client, url, headers)
    return reply


def _send(client: httpx2.Client, url: str, headers: dict[str, str]) -> httpx2.Response:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise SourceError("leads to an address that is not http or https. Use a direct link")
    # A signature covers the exact text of the path and the query. As a `target`, httpx sends them without changes.
    target = _escaped(parts.path or "/")
    if parts.query:
        target += f"?{_escaped(parts.query)}"
    request = client.build_request("GET", _without_login(url), headers=headers, extensions={"target": target.encode()})
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return client.send(request, auth=login, stream=True)


def _escaped(text: str, encoding: str = "utf-8") -> str:
    """Percent-encode only the characters that cannot be sent as they are."""
    return quote(text, safe=string.punctuation, encoding=encoding)


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _check_status(reply: httpx2.Response) -> None:
    status = reply.status_code
    if status in _TRANSIENT_STATUSES:
        raise _InterruptedDownloadError(f"HTTP {status}")
    if status in (400, 401, 403):
        raise SourceError(f"needs a login or has expired (HTTP {status}). {_SHARING_ADVICE}")
    if not reply.is_success:
        raise SourceError(f"leads to no file (HTTP {status}). Check the link")


def _announced_size(reply: httpx2.Response) -> int:
    """Return the size of the reply's body, or 0 if the server does not tell it."""
    if "Transfer-Encoding" in reply.headers:  # it overrides Content-Length
        return 0
    return int(reply.headers.get("Content-Length", 0))


def _version_of(reply: httpx2.Response) -> str | None:
    """Return what identifies the file in an If-Range header, which does not take a weak ETag."""
    etag = reply.headers.get("ETag")
    if etag is None or etag.startswith("W/"):
        return reply.headers.get("Last-Modified")
    return etag


def _cause_of(error: Exception) -> str:
    """Return the operating system's words for a network failure, or else the name of its class."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
    return type(error).__name__
