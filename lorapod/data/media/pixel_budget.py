"""The limit on the pixels that all threads of a process hold at full size, which bounds the memory of decoding."""

import contextlib
import threading
from collections.abc import Iterator


class PixelBudget:
    """A number of pixels that threads share. A thread waits until its file fits."""

    def __init__(self, pixels: int) -> None:
        self._total = pixels
        self._free = pixels
        self._changed = threading.Condition()
        self._holders: set[int] = set()  # the ids of threads

    @contextlib.contextmanager
    def reserve(self, pixels: int) -> Iterator[None]:
        """Hold `pixels` inside the block. A file that is larger than the whole budget is decoded alone.

        A thread that holds a reservation gets a second one for free, since waiting for it could never end.
        """
        thread = threading.get_ident()
        if thread in self._holders:
            yield
            return
        share = min(pixels, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= share)
            self._free -= share
            self._holders.add(thread)
        try:
            yield
        finally:
            with self._changed:
                self._free += share
                self._holders.remove(thread)
                self._changed.notify_all()


# Eight threads can each decode a 12-megapixel photo. A pixel takes 4 bytes, and up to 12 while it is converted.
DECODING = PixelBudget(100_000_000)
