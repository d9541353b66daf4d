"""Taking a request's pictures to its store while the next ones are generated."""

import asyncio
import contextlib
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorapod.core.cancellation import StoppedError, run_until_stopped
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, make_writable_folder, remove_partials, sha256
from lorapod.core.results import Result, sanitise_result, with_metadata, without_urls
from lorapod.formats.generated_folder import RESULT_FORMAT, SHEET_FILE
from lorapod.formats.records import RESULT_KEY
from lorapod.formats.request_digest import PROGRESS_KEY
from lorapod.preflight.generation.pictures import OrderedPicture
from lorapod.report.contact_sheet import Cell, contact_sheet, read_tile
from lorapod.run_state.erasure import erase_keys
from lorapod.run_state.trained_job import is_job_deleted
from lorapod.worker.generate.session import GenerateSession

_MAX_TEXT_LENGTH = 2000  # of a prompt in the result, which repeats it for each picture
_FINISHING_SECONDS = 1  # to end the generating process and make the sheet
_UPLOAD_CALL_SECONDS = 2
_UPLOAD_BYTES_PER_SECOND = 10e6


class Delivery:
    """The files of one request, from the moment that they are written."""

    def __init__(self, session: GenerateSession) -> None:
        self._session = session
        self._store = session.store(session.folder.name)
        self._pictures: Sequence[OrderedPicture] = []
        self._generated: asyncio.Queue[int | None] = asyncio.Queue()  # None follows the last index
        self._cells: dict[int, Cell] = {}
        self._facts: dict[Path, dict[str, Any]] = {}  # each file's checksum and size
        self._unsent: list[Path] = []
        self._task: asyncio.Task[None] | None = None
        self._links: dict[str, str] = {}
        self.folder: Path | None = None  # where the files are written, once the store has passed its checks

    async def open(self, *, allow_public: bool) -> Path:
        """Raise unless the store is private and can be written. Return the folder to write the pictures to."""
        session = self._session
        place = session.place
        if not place.is_in_place:
            await session.kept_store.require_usable(self._store, allow_public=allow_public)
            self._store.retry_seconds = session.settings.retry_seconds  # a failure from here on is an outage
        root = place.local_root or session.scratch_folder
        folder = root / session.folder.name / session.folder.prefix
        try:
            make_writable_folder(folder)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            param = "store" if place.has_store and place.is_in_place else "output_path"
            message = f"{param} {root} cannot be written ({error.strerror}). Choose another folder."
            raise JobError("invalid_request", message) from None
        self.folder = folder
        return folder

    def start(self, pictures: Sequence[OrderedPicture]) -> None:
        self._pictures = pictures
        self._task = asyncio.create_task(self._deliver_all())
        self._session.cleanup.callback(self._task.cancel)

    def add(self, index: int) -> None:
        """Queue a picture that has been written."""
        self._generated.put_nowait(index)

    def seconds_to_finish(self) -> float:
        """Estimate how long before its limit the request must stop generating. Without a picture, nothing is lost."""
        if not self._cells:
            return 0
        if self._session.place.is_in_place:
            return _FINISHING_SECONDS
        unsent_bytes = sum(self._facts[path]["bytes"] for path in self._unsent)
        return _FINISHING_SECONDS + _UPLOAD_CALL_SECONDS + unsent_bytes / _UPLOAD_BYTES_PER_SECOND

    async def finish(self) -> None:
        """Make the sheet, wait for the last uploads while there is time, and get the links. Raise if one fails."""
        if self._task is None or self.folder is None:
            return
        deadline = self._session.context.deadline
        self._session.progress.start_phase("uploading")
        self._generated.put_nowait(None)
        try:
            await run_until_stopped(deadline.is_overdue, self._task)
        except StoppedError:
            if len(self.images()) < len(self._session.progress.sampling_seconds):
                self._session.progress.warn("There was no time left to store the last pictures.")
        remove_partials(self.folder)
        if self._facts and not self._session.place.is_in_place:
            with contextlib.suppress(StoppedError):
                keys = list(map(self._key, self._facts))
                self._links = await run_until_stopped(deadline.has_passed, self._store.links(keys))

    def address(self, file: str = "") -> str:
        """Return a file's path on this worker, or its address in the store if the worker does not keep it."""
        folder = self._session.folder
        root = self._session.place.local_root
        if root:
            return str(root / folder.name / folder.prefix / file)
        return f"{self._store.job_url}/{folder.prefix}{file}".rstrip("/")

    def images(self) -> list[dict[str, Any]]:
        """Describe the pictures that are in the store, in the request's order."""
        images = []
        for index, ordered in enumerate(self._pictures):
            stored = self._describe_file(ordered.picture.path)
            if stored:
                seconds = round(self._session.progress.sampling_seconds[index], 4)
                images.append(stored | _describe_picture(ordered) | {"sampling_seconds": seconds})
        return images

    def sheet(self) -> dict[str, Any] | None:
        return self._describe_file(self.folder / SHEET_FILE) if self.folder else None

    async def store_result(self, result: Result) -> None:
        """Write the result last, for a caller who does not get the reply. A failure to do so is only a warning."""
        if self.folder is None:
            return
        session = self._session
        context = session.context
        record = {"format": RESULT_FORMAT, PROGRESS_KEY: context.request_digest} | without_urls(result)
        content = json.dumps(sanitise_result(with_metadata(record, context.metadata), context.redactor)).encode()
        try:
            if session.place.local_root:
                atomic_write(self.folder / RESULT_KEY, content)
            if not session.place.is_in_place and self._store.failure is None:
                await run_until_stopped(
                    context.deadline.has_passed, self._store.put({session.folder.result_key: content})
                )
        except (JobError, StoppedError, OSError) as error:
            session.progress.warn(f"The result is not in the store. {str(error) or 'There was no time left.'}")

    async def discard_if_job_is_deleted(self) -> None:
        """Delete the request's files and raise, if their job was deleted meanwhile. Call this after the last upload."""
        if self.folder is None or self._store.failure:
            return
        try:
            is_deleted = await run_until_stopped(self._session.context.deadline.has_passed, is_job_deleted(self._store))
        except (JobError, StoppedError):  # The pictures are stored, so a failure to look does not fail the request.
            return
        if is_deleted:
            await erase_keys(self._store, await self._store.inventory(self._session.folder.prefix))
            shutil.rmtree(self.folder, ignore_errors=True)
            raise JobError("conflict", f"{self._store.job_url} was deleted while its pictures were generated.")

    async def _deliver_all(self) -> None:
        session = self._session
        is_on_hub = session.place.location.kind == "hf"  # it limits the number of commits
        pause = session.settings.upload_seconds if is_on_hub else 0
        sent_at = time.monotonic()
        try:
            while (index := await self._generated.get()) is not None:
                await self._take_in(index)
                is_last = len(self._cells) == len(self._pictures)  # it is sent together with the sheet
                if self._generated.empty() and not is_last and time.monotonic() - sent_at >= pause:
                    await self._send()
                    sent_at = time.monotonic()
            if self._cells:
                self._note(*await asyncio.to_thread(self._write_sheet))
                await self._send()
        except Exception:
            session.context.deadline.stop.set()  # more pictures would be paid for and lost
            raise

    async def _take_in(self, index: int) -> None:
        ordered = self._pictures[index]
        path = ordered.picture.path
        facts, cell = await asyncio.to_thread(lambda: (_facts_of(path), _cell_of(ordered)))
        self._cells[index] = cell
        self._note(path, facts)

    def _write_sheet(self) -> tuple[Path, dict[str, Any]]:
        assert self.folder is not None
        path = self.folder / SHEET_FILE
        atomic_write(path, contact_sheet([cell for _, cell in sorted(self._cells.items())]))
        return path, _facts_of(path)

    def _note(self, path: Path, facts: dict[str, Any]) -> None:
        self._facts[path] = facts
        if not self._session.place.is_in_place:
            self._unsent.append(path)

    async def _send(self) -> None:
        if self._unsent:
            await self._store.put({self._key(path): path for path in self._unsent})
            self._unsent = []

    def _key(self, path: Path) -> str:
        return self._session.folder.prefix + path.name

    def _describe_file(self, path: Path) -> dict[str, Any] | None:
        if path not in self._facts or path in self._unsent:
            return None
        key = self._key(path)
        link = {"url": self._links[key]} if key in self._links else {}
        return {"file": key, "path": self.address(path.name), **link, **self._facts[path]}


def _facts_of(path: Path) -> dict[str, Any]:
    return {"sha256": sha256(path), "bytes": path.stat().st_size}


def _cell_of(ordered: OrderedPicture) -> Cell:
    request = ordered.picture.request
    return Cell(
        tile=read_tile(ordered.picture.path, request.frames),
        prompt=f"{ordered.prompt_index + 1}. {request.prompt}",
        strength=request.strength if ordered.stack else None,
        step=ordered.step,
        seed=request.seed,
    )


def _describe_picture(ordered: OrderedPicture) -> dict[str, Any]:
    request = ordered.picture.request
    loras = [
        {"name": lora.name, "strength": lora.strength * request.strength, "step": lora.step} for lora in ordered.stack
    ]
    return {
        "prompt": request.prompt[:_MAX_TEXT_LENGTH],
        "prompt_index": ordered.prompt_index,
        "neg": request.negative[:_MAX_TEXT_LENGTH],
        "seed": request.seed,
        "strength": request.strength if loras else None,
        "step": ordered.step,
        "loras": loras,
        "width": request.width,
        "height": request.height,
        "num_frames": request.frames,
        **({"fps": request.fps} if request.frames > 1 else {}),
        "sample_steps": request.steps,
        "guidance_scale": request.guidance,
    }
