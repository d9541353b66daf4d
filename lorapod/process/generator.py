"""A trainer process that stays alive between tasks, and keeps one model loaded to generate with.

Each task is one line on its standard input. It answers with events, of which `TaskDone` or `Failed` is the last.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lorapod.core.advice import param_name
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError, Reason
from lorapod.core.files import file_signatures
from lorapod.core.settings import BUNDLED, Settings
from lorapod.formats import events
from lorapod.formats.generation import Base, GenerationTask, Placement
from lorapod.hardware.machine import Machine, this_machine
from lorapod.models import MODELS
from lorapod.process.stalls import CPU_PATIENCE, USUAL_PATIENCE, StallLimit
from lorapod.process.standby import Standby
from lorapod.process.supervisor import ChildProcess

FLAG = "--generate"


def survives(error: JobError) -> bool:
    """Tell whether the process takes more tasks after this error. Any but a bad input may have damaged its state."""
    return error.code == "invalid_request"


def out_of_memory(reason: Reason | None) -> JobError:
    """Return the error for running out of VRAM or RAM, with the fixes that apply to generating."""
    sizes = f"{param_name('width')}, {param_name('height')} or {param_name('num_frames')}"
    if reason == Reason.GPU_OUT_OF_MEMORY:
        message = f"The GPU ran out of memory. Lower {sizes}, stack fewer LoRAs, or use a GPU with more VRAM."
    else:
        message = f"The machine ran out of RAM. Use a worker with more memory, or lower {sizes}."
    return JobError("out_of_memory", message, reason)


class Generator:
    """The worker's holder of the generating process. It starts one from `standby`, whose imports may be done."""

    def __init__(self, standby: Standby) -> None:
        self._standby = standby
        self._lock = asyncio.Lock()
        self._process: ChildProcess | None = None
        self._base: Base | None = None
        self._signatures: dict[str, object] = {}  # of the base's files, from before they were loaded
        self._has_weights = False  # a process has none if all of its tasks were refused
        self._idle_machine: Machine | None = None

    @property
    def loaded(self) -> Base | None:
        """The base of the living process, as its latest task gave it."""
        return self._base if self._process and self._process.is_alive else None

    def placement_of(self, model: str, weights: Mapping[str, Path]) -> Placement | None:
        """Return how these weights are held, if they are loaded and their files have not changed since."""
        base = self.loaded
        if base is None or base.model != model or not self._has_weights:
            return None
        for name in MODELS[model].components:
            if name not in weights or _signature(weights[name]) != self._signatures[name]:
                return None
        return base.plan.placement

    async def idle_machine(self, device: str) -> Machine:
        """Return the machine to plan for. The memory that the process holds counts as free.

        While a model is loaded, this is the measurement from before it was. Without one, the model is unloaded.
        """
        if not (self.loaded and self._idle_machine and self._idle_machine.device == device):
            await self.unload()
            self._idle_machine = await asyncio.to_thread(this_machine, device)
        return self._idle_machine

    async def run(
        self, settings: Settings, task: GenerationTask, *, on_event: events.Emit, stop: asyncio.Event
    ) -> None:
        """Generate the task's pictures, in the living process if that has the task's base, and else in a new one.

        `on_event` gets Phase, Timed, Warned and Generated events. A failure raises JobError, and `stop` raises
        StoppedError. Pictures that were written stay. The process is then gone, unless it `survives` the error.
        The trainer's install must have been awaited.
        """
        async with self._lock:
            if stop.is_set():
                raise StoppedError
            base = task.base
            signatures = {name: _signature(path) for name, path in base.used_weights.items()}
            is_warm = (
                self.loaded is not None
                and (self.loaded.model, self.loaded.plan.placement) == (base.model, base.plan.placement)
                and self._signatures == signatures
            )
            if not is_warm:
                await self._end_process()
            self._base = base
            self._signatures = signatures
            try:
                await self._send(settings, task, on_event, stop)
            except JobError as error:
                if not survives(error):
                    await self._end_process()
                if error.code == "out_of_memory":
                    raise out_of_memory(error.reason) from None
                raise
            except BaseException:  # a stop, a cancel, or an error in `on_event`
                await self._end_process()
                raise

    async def unload(self) -> None:
        """End the process after its current task, and wait until its VRAM and RAM are free."""
        async with self._lock:
            await self._end_process()

    def close(self) -> None:
        """Kill an idle process without waiting, for a worker that is about to exit."""
        if self._process and self._process.is_alive:
            self._process.close()
        self._process = None

    async def _send(self, settings: Settings, task: GenerationTask, on_event: events.Emit, stop: asyncio.Event) -> None:
        """Run the task. A warm process that dies before it has begun is replaced."""
        is_warm = self._process is not None
        if self._process is None:
            if not settings.uses_builtin_trainer:  # ostris/ai-toolkit only trains
                settings = replace(settings, ai_toolkit_dir=BUNDLED / "ai-toolkit")
            self._process = self._standby.take(settings, [FLAG], keeps_input=True)
            on_event(events.Phase(name="starting"))
        received: list[events.Event] = []

        def receive(event: events.Event) -> bool:
            received.append(event)
            if event == events.Phase(name="generating"):
                self._has_weights = True
            if isinstance(event, events.TaskDone | events.Failed):
                return True
            on_event(event)
            return False

        patience = CPU_PATIENCE if task.base.plan.placement.device == "cpu" else USUAL_PATIENCE
        stall_limit = StallLimit(seconds=settings.stall_seconds, patience=patience)
        process_exit = await self._process.exchange(task.to_line(), receive=receive, stop=stop, stall_limit=stall_limit)
        last = received[-1] if received else None
        if isinstance(last, events.TaskDone):
            return
        if process_exit and process_exit.stopped:
            raise StoppedError
        if isinstance(last, events.Failed):
            raise last.as_error()
        assert process_exit is not None
        if not is_warm or received:
            raise process_exit.error("The generating process")
        await self._end_process()
        await self._send(settings, task, on_event, stop)

    async def _end_process(self) -> None:
        process = self._process
        self._process = None
        self._has_weights = False
        if process:
            await process.kill()


def _signature(path: Path) -> object:
    """Return a value that changes when a folder's files, or a single file, are replaced or removed."""
    try:
        if path.is_dir():
            return file_signatures([path])
        status = path.stat()
        return str(path.resolve()), status.st_size, status.st_mtime_ns
    except OSError:
        return None
