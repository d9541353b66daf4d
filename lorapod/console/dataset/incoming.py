"""The files of an upload while the browser is still sending them, one to a request."""

import contextlib
import shutil
from collections.abc import AsyncIterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_path


class IncomingUpload:
    """Each file is kept under its number. Its name comes last, with those of all the others."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def receive(self, number: int, chunks: AsyncIterable[bytes]) -> None:
        try:
            with atomic_path(self._folder / str(number)) as partial, partial.open("wb") as file:
                async for chunk in chunks:
                    file.write(chunk)
        except OSError as error:
            raise JobError("dataset", f"It could not be saved ({error.strerror}). Check the disk.") from None

    def files(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        """Yield the files that have arrived. Only one is open at a time, and each is removed once it is read."""
        for number, name in enumerate(names):
            path = self._folder / str(number)
            if path.exists():
                with path.open("rb") as file:
                    yield name, file
                with contextlib.suppress(OSError):
                    path.unlink()

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for number, name in enumerate(names) if not (self._folder / str(number)).exists()]

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
