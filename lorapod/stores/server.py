"""The child process that runs a `StoreClient`'s calls.

An upload here takes no time from the worker's event loop. It can also be ended at any moment by killing the process,
whereas boto3, huggingface_hub and a hung network volume cannot be interrupted from inside one.

The process reads pickles from standard input: first the store's location, then one call at a time with its job's name.
It writes each result or error to standard output, as a pickle after its length in 8 bytes. Only the worker that
started the process can write to its pipe, so pickles are safe here.
"""

import functools
import os
import pickle
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from lorapod.core.errors import as_job_error
from lorapod.core.urls import is_public
from lorapod.process.standard_streams import take_stdin, take_stdout
from lorapod.stores.base import Store, StoreError, StoreLocation

_UPLOAD_NICENESS = 10
_OPEN_JOBS = 16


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
    lower_priority = None
    if sys.platform != "win32":  # there, the process is started with a console of its own
        # Ctrl-C does not reach another process group, so the last save can still be stored. A session of its own would
        # do that too, but Linux would then ignore the niceness.
        os.setpgid(0, 0)
        # Uploads yield the CPU to the trainer. On Linux, niceness applies to one thread and those that it starts.
        lower_priority = functools.partial(os.nice, _UPLOAD_NICENESS)
    replies = os.fdopen(take_stdout(), "wb")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(os.fdopen(take_stdin(), "rb"), requests), daemon=True).start()
    upload_thread = ThreadPoolExecutor(1, initializer=lower_priority)

    location = requests.get()
    if location.account and location.account.public_only:
        sys.addaudithook(_refuse_private_addresses)
    store_of = functools.lru_cache(_OPEN_JOBS)(functools.partial(open_store, location))
    while True:
        name, method, arguments = requests.get()
        try:
            call = functools.partial(getattr(store_of(name), method), *arguments)
            uploads_files = method == "put" and any(isinstance(content, Path) for content in arguments[0].values())
            reply = upload_thread.submit(call).result() if uploads_files else call()
        except StoreError as error:
            reply = error
        except Exception as error:
            reply = as_job_error(error, "store")
        data = pickle.dumps(reply)
        replies.write(len(data).to_bytes(8) + data)
        replies.flush()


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
