"""A store's calls, run in a process of their own.

An upload there takes no time from the worker's event loop, and can be ended at any moment, which neither
boto3 nor huggingface_hub nor a hung network volume allows within a process.
"""

import functools
import os
import pickle
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lorapod.core.errors import as_job_error
from lorapod.core.urls import is_public
from lorapod.stores.base import WORKERS, Store, StoreError, StoreLocation


def _serve() -> None:
    """Only the worker that started this process can write to its pipe, so pickles are safe here."""
    # So that Ctrl-C leaves it to store the last save. In a session of its own, Linux would ignore its niceness.
    os.setpgid(0, 0)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    store: Store | None = None
    # Uploads yield the CPU to the trainer. On Linux, this holds for that thread and those that it starts.
    background = ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,))
    place, name = calls.get()
    if place.account and place.account.public_only:
        sys.addaudithook(_public_only)
    while True:
        method, arguments = calls.get()
        try:
            store = store or open_store(place, name)
            call = functools.partial(getattr(store, method), *arguments)
            is_upload = method == "put" and any(isinstance(content, Path) for content in arguments[0].values())
            reply = background.submit(call).result() if is_upload else call()
        except Exception as error:
            reply = error if isinstance(error, StoreError) else as_job_error(error, "store")
        data = pickle.dumps(reply)
        replies.write(len(data).to_bytes(8) + data)
        replies.flush()


def _listen(calls: "queue.SimpleQueue[Any]") -> None:
    """However the worker dies, the pipe closes, and this process goes too."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _public_only(event: str, arguments: tuple[Any, ...]) -> None:
    """Checks the very address that is connected to, whatever name or redirect led there."""
    if event == "socket.connect" and isinstance(arguments[1], tuple) and not is_public(arguments[1][0]):
        raise StoreError(
            "s3Config.endpointUrl leads to a loopback, private or link-local address",
            "use a public one, or set the worker's LORAPOD_ALLOW_PRIVATE_URLS=1",
        )


def open_store(place: StoreLocation, name: str) -> Store:
    """With no name, the files lie directly in the place. Each back end's library is imported only if needed."""
    folder = f"{name}/" if name else ""
    whose = "this computer's" if place.is_seen_from_client else WORKERS
    if place.kind == "s3":
        from lorapod.stores.s3 import S3Store

        return S3Store(place.root, place.prefix + folder, place.account, whose)
    if place.kind == "hf":
        from lorapod.stores.hub import HubStore

        return HubStore(place.root, place.prefix + folder, private=place.private, whose=whose)
    from lorapod.stores.folder import FolderStore

    return FolderStore(Path(place.root, folder))


if __name__ == "__main__":
    _serve()
