"""Saving a checkpoint and its LoRAs. Training waits only for a copy to the host; a thread writes the files."""

import itertools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, replacing
from lorapod.formats import checkpoint, events
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.metrics import TrainingHistory
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.adapters.save import lora_metadata, lora_tensors, write_lora
from lorapod_trainer.runtime.devices import DTYPES, peak_memory
from lorapod_trainer.runtime.host_buffers import HostCopies
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train import checkpoint_state
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        job: TrainerJob,
        fingerprint: Fingerprint,
        stepper: Stepper,
        picks: BestWeights,
        per_epoch: int,
        reporter: Reporter,
        *,
        writes: bool,
    ) -> None:
        """Of several processes, which all hold the same state, one `writes`."""
        self._writes = writes
        self._job, self._fingerprint, self._stepper, self._reporter = job, fingerprint, stepper, reporter
        self._per_epoch, self._copies = per_epoch, HostCopies()
        self._picks, self._dtype = picks, DTYPES[job.process.save.dtype]
        self._written: set[Path] = set()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, history: TrainingHistory, *, with_checkpoint: bool = True) -> None:
        if not self._writes:
            return
        self._reporter.phase("saving")
        self.wait()  # the last save is written from the same memory
        started, stepper = time.monotonic(), self._stepper
        snapshot = checkpoint_state.capture(stepper, history, self._picks, self._copies) if with_checkpoint else None
        with stepper.released_weights():
            loras = {e: lora_tensors(stepper.denoiser, e, self._copies, self._dtype) for e in stepper.denoiser.loras}
        step, outputs = stepper.steps_done, self._job.outputs
        saved = events.Saved.of(step, history, final=history.has_ended(step, self._job.process, len(loras)))
        saved = saved.model_copy(update={"peak_memory_bytes": peak_memory(stepper.denoiser.family.device)})
        files = {outputs.newest(expert, saved): (step, tensors) for expert, tensors in loras.items()}
        for expert in loras:
            if (path := outputs.pick(expert, saved)) not in files and path not in self._written:
                files[path] = (saved.picks[expert.name or ""], self._picks.tensors[expert.component])
        self._written |= files.keys()
        history = history.model_copy(update={"losses": [*history.losses], "evaluations": [*history.evaluations]})
        self._writing = self._thread.submit(self._write, saved, snapshot, files, history, started)

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Lets a save finish even when training has failed."""
        self._thread.shutdown()

    def _write(
        self,
        saved: events.Saved,
        snapshot: checkpoint_state.Snapshot | None,
        files: dict[Path, tuple[int, dict[str, Tensor]]],
        history: TrainingHistory,
        started: float,
    ) -> None:
        """The checkpoint comes first, since the LoRAs can be made again from it."""
        outputs, step = self._job.outputs, saved.step
        raw = [tensor for name, tensor in snapshot.tensors.items() if name.startswith("weights/")] if snapshot else []
        if not all(map(_is_finite, itertools.chain(raw, *(tensors.values() for _, tensors in files.values())))):
            raise JobError("diverged", f"The LoRA's weights are not finite at step {step}: lower learning_rate.")
        if snapshot:
            arrays = {name: tensor.numpy() for name, tensor in snapshot.tensors.items()}
            metadata = checkpoint.metadata_of(step, self._fingerprint, snapshot.state, arrays)
            with replacing(outputs.checkpoint(step), durable=True) as partial:
                safetensors.torch.save_file(snapshot.tensors, partial, metadata)
        atomic_write(outputs.metrics, history.dump_metrics())
        for path, (at, tensors) in files.items():
            epoch = at * self._job.process.train.gradient_accumulation // self._per_epoch
            write_lora(
                path, {key: each.to(self._dtype) for key, each in tensors.items()}, lora_metadata(self._job, at, epoch)
            )
            log.info("Saved %s", path)
        self._reporter.emit(saved.model_copy(update={"seconds": time.monotonic() - started if snapshot else None}))
        for key in outputs.outdated(outputs.keys(), saved, self._job.process.save.max_step_saves_to_keep):
            (outputs.folder / key).unlink(missing_ok=True)


def _is_finite(tensor: Tensor) -> bool:
    """In NumPy where it has the type: torch would start a second team of threads beside training's."""
    return bool(np.isfinite((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()).all())
