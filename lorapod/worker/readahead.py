"""Reading weights into the page cache while the job is busy with other things."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.formats.diffusers_folder import needed_files
from lorapod.hardware.machine import free_ram
from lorapod.weights.resolve import Part

_THREADS = 4
_CHUNK = 2**23
_ORDER_OF_USE = ("vae", "text_encoder", "text_encoder_2", "transformer", "transformer_2")


class ReadAhead:
    """On threads that nothing waits for, as a volume may hang."""

    def __init__(self) -> None:
        self._stopped = threading.Event()

    def start(self, parts: Callable[[], Iterable[Part]]) -> None:
        threading.Thread(target=self._run, args=(parts,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, parts: Callable[[], Iterable[Part]]) -> None:
        files: queue.SimpleQueue[Path] = queue.SimpleQueue()
        with contextlib.suppress(JobError, OSError):  # the job will say so when it gets there
            room = free_ram() * 0.7  # more would push out what is needed first
            for path in _files_of(parts()):
                if (room := room - path.stat().st_size) < 0:
                    break
                files.put(path)
        for _ in range(_THREADS):
            threading.Thread(target=self._read, args=(files,), daemon=True).start()

    def _read(self, files: queue.SimpleQueue[Path]) -> None:
        buffer = bytearray(_CHUNK)
        with contextlib.suppress(queue.Empty, OSError):
            while not self._stopped.is_set():
                with files.get_nowait().open("rb", buffering=0) as file:
                    while not self._stopped.is_set() and file.readinto(buffer):
                        pass


def _files_of(parts: Iterable[Part]) -> Iterator[Path]:
    named = {part.name: part for part in parts}
    for name in _ORDER_OF_USE:
        if folder := name in named and named[name].find():
            names = needed_files(name, (path.name for path in folder.iterdir()))
            yield from (folder / file for file in names if file.endswith(".safetensors"))
