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
_CHUNK_BYTES = 2**23
_SHARE_OF_FREE_RAM = 0.7  # reading more would push the files that are needed first out of the cache
_ORDER_OF_USE = ("vae", "text_encoder", "text_encoder_2", "transformer", "transformer_2")


class ReadAhead:
    """Background reads of a job's weights. Nothing waits for its threads, because a network volume may hang."""

    def __init__(self) -> None:
        self._stopped = threading.Event()

    def start(self, find_parts: Callable[[], Iterable[Part]]) -> None:
        """Start reading. `find_parts` is called in the background too, since it may touch the volume."""
        threading.Thread(target=self._start_readers, args=(find_parts,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _start_readers(self, find_parts: Callable[[], Iterable[Part]]) -> None:
        files: queue.SimpleQueue[Path] = queue.SimpleQueue()
        with contextlib.suppress(JobError, OSError):  # the job reports these when it needs the weights
            bytes_left = free_ram() * _SHARE_OF_FREE_RAM
            for path in weight_files(find_parts()):
                bytes_left -= path.stat().st_size
                if bytes_left < 0:
                    break
                files.put(path)
        for _ in range(_THREADS):
            threading.Thread(target=self._read, args=(files,), daemon=True).start()

    def _read(self, files: queue.SimpleQueue[Path]) -> None:
        buffer = bytearray(_CHUNK_BYTES)
        with contextlib.suppress(queue.Empty, OSError):
            while not self._stopped.is_set():
                with files.get_nowait().open("rb", buffering=0) as file:
                    while not self._stopped.is_set() and file.readinto(buffer):
                        pass


def weight_files(parts: Iterable[Part]) -> Iterator[Path]:
    """Yield the weight files that are on this machine, in the order in which the trainer loads them."""
    parts_by_name = {part.name: part for part in parts}
    for name in _ORDER_OF_USE:
        if name not in parts_by_name:
            continue
        folder = parts_by_name[name].find()
        if folder and folder.is_file():
            yield folder
        elif folder:
            file_names = needed_files(name, (path.name for path in folder.iterdir()))
            yield from (folder / file_name for file_name in file_names if file_name.endswith(".safetensors"))
