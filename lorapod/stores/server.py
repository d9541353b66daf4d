"""The child process that runs a `StoreClient`'s calls.

An upload here takes no time from the worker's event loop. It can also be ended at any moment by killing the process,
whereas boto3, huggingface_hub and a hung network volume cannot be interrupted from inside one.

The process reads pickles from standard input: first the store's location, then one call at a time with its job's name.
It writes each result or error to standard output, as a pickle after its length in 8 bytes. Only the worker that
started the process can write to its pipe, so pickles are safe here.

With `--shared`, it serves all of a client's jobs. Each call then has an id and a location, and a thread of its own.
"""

import functools
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from lorapod.core.errors import as_job_error
from lorapod.core.urls import is_public
from lorapod.process.standard_streams import take_stdin, take_stdout
from lorapod.stores.base import Store, StoreError, StoreLocation

SHARED_FLAG = "--shared"
_UPLOAD_NICENESS = 10
_OPEN_JOBS = 16
_OPEN_SHARED_JOBS = 512
_BUCKET_SECONDS = 300  # After this long, a bucket is opened again, with the keys as they are then.


def open_store(location: StoreLocation, name: str) -> Store:
    """Open the folder of the job `name`, or the location itself if `name` is empty.

    Each kind of store is imported only when it is needed, as its library is slow to import.
    """
    folder = f"{name}/" if name else ""
    prefix = location.prefix + folder
    if location.kind == "s3":
        from lorapod.stores.s3 import S3Store

        return S3Store(location.root, prefix, location.account, on_client=location.is_seen_from_client)
    if location.kind == "hf":
        from lorapod.stores.hub import HubStore

        return HubStore(location.root, prefix, private=location.private, on_client=location.is_seen_from_client)
    from lorapod.stores.folder import FolderStore

    return FolderStore(Path(location.root, folder))


def _serve() -> None:
    if sys.platform != "win32":  # there, the process is started with a console of its own
        # Ctrl-C does not reach another process group, so the last save can still be stored. A session of its own would
        # do that too, but Linux would then ignore the niceness.
        os.setpgid(0, 0)
    replies = os.fdopen(take_stdout(), "wb")
    replies_lock = threading.Lock()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(os.fdopen(take_stdin(), "rb"), requests), daemon=True).start()

    def send(reply: object) -> None:
        data = pickle.dumps(reply)
        with replies_lock:
            replies.write(len(data).to_bytes(8) + data)
            replies.flush()

    serve = _serve_together if SHARED_FLAG in sys.argv else _serve_in_turn
    serve(requests.get, send)


def _serve_in_turn(receive: Callable[[], Any], send: Callable[[object], None]) -> None:
    lower_priority = None
    if sys.platform != "win32":
        # Uploads yield the CPU to the trainer. On Linux, niceness applies to one thread and those that it starts.
        lower_priority = functools.partial(os.nice, _UPLOAD_NICENESS)
    upload_thread = ThreadPoolExecutor(1, initializer=lower_priority)

    location = receive()
    if location.account and location.account.public_only:
        sys.addaudithook(_refuse_private_addresses)
    store_of = functools.lru_cache(_OPEN_JOBS)(functools.partial(open_store, location))

    def run(name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        call = functools.partial(getattr(store_of(name), method), *arguments)
        uploads_files = method == "put" and any(isinstance(content, Path) for content in arguments[0].values())
        return upload_thread.submit(call).result() if uploads_files else call()

    while True:
        send(_result_or_error(run, *receive()))


def _serve_together(receive: Callable[[], Any], send: Callable[[object], None]) -> None:
    opening = threading.Lock()  # Neither boto3 nor huggingface_hub may be set up by two threads at once.

    @functools.lru_cache(_OPEN_JOBS)
    def open_bucket(location: StoreLocation, period: float) -> Any:
        return open_store(location, "")

    @functools.lru_cache(_OPEN_SHARED_JOBS)
    def store_of(connection_id: int, location: StoreLocation, name: str) -> Store:
        if location.kind != "s3":
            return open_store(location, name)
        bucket = open_bucket(replace(location, prefix=""), time.monotonic() // _BUCKET_SECONDS)
        return bucket.in_folder(location.prefix + (f"{name}/" if name else ""))

    def run(folder: tuple[int, StoreLocation, str], method: str, arguments: tuple[Any, ...]) -> Any:
        with opening:
            store = store_of(*folder)
        return getattr(store, method)(*arguments)

    def answer(call_id: int, *call: Any) -> None:
        send((call_id, _result_or_error(run, *call)))

    while True:
        threading.Thread(target=answer, args=receive(), daemon=True).start()


def _result_or_error(run: Callable[..., Any], *call: Any) -> Any:
    try:
        return run(*call)
    except StoreError as error:
        return error
    except Exception as error:
        return as_job_error(error, "store")


def _read_requests(pipe: BinaryIO, requests: "queue.SimpleQueue[Any]") -> None:
    """Queue what arrives on standard input, and exit when it closes. It closes however the worker dies."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _refuse_private_addresses(event: str, arguments: tuple[Any, ...]) -> None:
    """Check, as an audit hook, the address that a socket really connects to, whatever name or redirect led there."""
    if event != "socket.connect":
        return
    address = arguments[1]
    if isinstance(address, tuple) and not is_public(address[0]):
        raise StoreError(
            "s3Config.endpointUrl leads to a loopback, private or link-local address",
            "Use a public address, or set the worker's LORAPOD_ALLOW_PRIVATE_URLS=1",
        )


if __name__ == "__main__":
    _serve()
