"""Preparing the next items on other threads while the current one is in use."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

THREADS = min(8, os.cpu_count() or 1)  # for decoding images and videos; more would only use more memory
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def prefetched(
    load: Callable[[_Key], _Value], keys: Iterable[_Key], *, ahead: int, threads: int = 1
) -> Generator[_Value, None, None]:
    """Yield `load(key)` for each key, in order, computing the values on other threads.

    Unlike Executor.map, this keeps at most `ahead` values waiting in memory.
    """
    pending: collections.deque[Future[_Value]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for key in keys:
            pending.append(pool.submit(load, key))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
