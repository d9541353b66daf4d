"""Preparing the next items on other threads while this one is used."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

THREADS = min(8, os.cpu_count() or 1)  # for decoding; more would only add to the memory in use
Key = TypeVar("Key")
Value = TypeVar("Value")


def prefetched(
    make: Callable[[Key], Value], keys: Iterable[Key], *, ahead: int, threads: int = 1
) -> Generator[Value, None, None]:
    """`map(make, keys)`, in order. Unlike Executor.map, it holds at most `ahead` values in waiting."""
    waiting: collections.deque[Future[Value]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for key in keys:
            waiting.append(pool.submit(make, key))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
