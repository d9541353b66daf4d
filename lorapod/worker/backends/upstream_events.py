"""The events that ostris/ai-toolkit does not send, read from the files that it leaves."""

import asyncio
import contextlib
from pathlib import Path

from lorapod.config.checks import trained_experts
from lorapod.config.samples import previews_of
from lorapod.formats import events
from lorapod.formats.diffusers_folder import is_whole_safetensors
from lorapod.formats.output_folder import OutputFolder
from lorapod.preflight.validate import CheckedJob

LOOK_SECONDS = 5.0


class UpstreamFiles:
    def __init__(self, job: CheckedJob, emit: events.Emit) -> None:
        self._outputs, self._emit, self._steps = OutputFolder.of(job.name, job.process), emit, job.process.train.steps
        self._experts = trained_experts(job.model, job.process)
        self._prompts = [preview.prompt for preview in previews_of(job.model, job.process)]
        self._earlier = self._file_times()
        self._reported = 0

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            self._report_periodic_save()

    def read_last(self, *, exited_cleanly: bool) -> None:
        new = {path for path, written in self._file_times().items() if self._earlier.get(path) != written}
        for step, index, path in self._outputs.samples():
            if path in new:
                prompt = self._prompts[index] if index < len(self._prompts) else ""
                self._emit(events.Sample(path=str(path), step=step, prompt=prompt))
        # It saves before its last previews, so the LoRA may be whole although it was stopped or crashed.
        finals = [self._outputs.lora(expert) for expert in self._experts]
        if all(path in new and (exited_cleanly or is_whole_safetensors(path)) for path in finals):
            self._emit(events.Saved(step=self._steps, final=True))
        else:
            self._report_periodic_save()

    def _report_periodic_save(self) -> None:
        """It writes in place, so the newest may be half done."""
        for step in reversed(self._outputs.saved_steps()):
            if step > self._reported and all(is_whole_safetensors(self._outputs.lora(e, step)) for e in self._experts):
                self._reported = step
                self._emit(events.Saved(step=step, final=False))

    def _file_times(self) -> dict[Path, int]:
        times = {}
        for path in [*self._outputs.saves().get(None, []), *(path for _, _, path in self._outputs.samples())]:
            with contextlib.suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
        return times
