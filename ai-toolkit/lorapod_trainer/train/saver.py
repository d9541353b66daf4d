"""Saving a checkpoint and its adapter files. Training waits only for a copy to the host; a thread writes them."""

import contextlib
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_path, atomic_write
from lorapod.formats import checkpoint, events
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.metrics import TrainingHistory
from lorapod.formats.retention import Retention
from lorapod.models import Expert
from lorapod_trainer.batch import Tensors
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.adapters.save import file_metadata, write_adapter_file
from lorapod_trainer.runtime.devices import DTYPES, peak_memory
from lorapod_trainer.runtime.host_buffers import HostCopies
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train import checkpoint_state
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _AdapterFile:
    step: int
    tensors: Tensors  # on the host


class Saver:
    """Saves in the background. All processes hold the same state, so only one of them `writes`."""

    def __init__(
        self,
        job: TrainerJob,
        fingerprint: Fingerprint,
        stepper: Stepper,
        best_weights: BestWeights,
        batches_per_epoch: int,
        reporter: Reporter,
        *,
        writes: bool,
    ) -> None:
        self._job = job
        self._fingerprint = fingerprint
        self._stepper = stepper
        self._best_weights = best_weights
        self._batches_per_epoch = batches_per_epoch
        self._reporter = reporter
        self._writes = writes
        self._dtype = DTYPES[job.process.save.dtype]
        self._retention = Retention(job.outputs, job.process, first_step=stepper.steps_done)
        self._copies = HostCopies()
        self._written: set[Path] = set()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.best_steps: dict[str, int] = {}  # as the latest save named them

    def save(self, history: TrainingHistory, *, with_checkpoint: bool = True, is_last: bool = False) -> None:
        """Copy the current state to the host, and start writing it. `is_last` says that no save follows in this run."""
        if not self._writes:
            return
        self._reporter.phase("saving")
        self.wait()  # the last save is written from the same memory
        started = time.monotonic()
        stepper = self._stepper
        step = stepper.steps_done
        snapshot = None
        if with_checkpoint:
            snapshot = checkpoint_state.capture(stepper, history, self._best_weights, self._copies)
        adapters = self._copy_adapters()

        is_final = history.has_ended(step, self._job.process, len(adapters))
        saved = events.Saved.of(step, history, final=is_final, is_last=is_last)
        self.best_steps = saved.best_steps
        saved = saved.model_copy(update={"peak_memory_bytes": peak_memory(stepper.denoiser.family.device)})
        files = self._files_to_write(saved, adapters)
        self._written |= files.keys()
        self._writing = self._thread.submit(self._write, saved, snapshot, files, _copy_of(history), started)

    def save_scores(self, history: TrainingHistory, scored: Sequence[events.Scored]) -> None:
        """Write the metrics again after the running save, and then report the new scores that they hold."""
        if self._writes:
            self._thread.submit(self._write_scores, _copy_of(history), scored)

    def check(self) -> None:
        """Raise if the last save has failed. This does not wait."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the last save, and raise if it has failed."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def close(self) -> None:
        """Let a running save finish, even if training has failed."""
        self._thread.shutdown()

    def _copy_adapters(self) -> dict[Expert, Tensors]:
        """Copy the tensors of each expert's file to the host."""
        adapters = {}
        with self._stepper.released_weights():
            for expert, adapter in self._stepper.denoiser.adapters.items():
                adapters[expert] = {
                    key: self._copies.copy(f"adapter/{expert.name}/{key}", tensor, self._dtype)
                    for key, tensor in adapter.file_tensors().items()
                }
        return adapters

    def _files_to_write(self, saved: events.Saved, adapters: dict[Expert, Tensors]) -> dict[Path, _AdapterFile]:
        """Return each expert's newest file, and the file of its best checkpoint unless this run has written it."""
        outputs = self._job.outputs
        files = {
            outputs.newest_lora(expert, saved): _AdapterFile(saved.step, tensors)
            for expert, tensors in adapters.items()
        }
        for expert in adapters:
            best_path = outputs.best_lora(expert, saved)
            if best_path not in files and best_path not in self._written:
                best_step = saved.best_steps[expert.name or ""]
                files[best_path] = _AdapterFile(best_step, self._best_weights.tensors[expert.component])
        return files

    def _write(
        self,
        saved: events.Saved,
        snapshot: checkpoint_state.Snapshot | None,
        files: dict[Path, _AdapterFile],
        history: TrainingHistory,
        started: float,
    ) -> None:
        """Write one save, report it, and delete outdated files.

        The checkpoint comes first, because the adapter files can be made again from it.
        """
        outputs = self._job.outputs
        _require_finite(saved.step, snapshot, files)
        if snapshot:
            self._write_checkpoint(saved.step, snapshot)
        atomic_write(outputs.metrics, history.dump_metrics())
        for path, file in files.items():
            self._write_adapter(path, file)
        seconds = time.monotonic() - started if snapshot else None
        self._reporter.emit(saved.model_copy(update={"seconds": seconds}))
        for key in self._retention.outdated_keys(outputs.keys(), saved):
            (outputs.folder / key).unlink(missing_ok=True)

    def _write_scores(self, history: TrainingHistory, scored: Sequence[events.Scored]) -> None:
        with contextlib.suppress(OSError):  # the next save writes them too
            atomic_write(self._job.outputs.metrics, history.dump_metrics())
        for event in scored:
            self._reporter.emit(event)

    def _write_checkpoint(self, step: int, snapshot: checkpoint_state.Snapshot) -> None:
        arrays = {name: tensor.numpy() for name, tensor in snapshot.tensors.items()}
        metadata = checkpoint.checkpoint_metadata(step, self._fingerprint, snapshot.state, arrays)
        with atomic_path(self._job.outputs.checkpoint(step), durable=True) as partial:
            safetensors.torch.save_file(snapshot.tensors, partial, metadata)

    def _write_adapter(self, path: Path, file: _AdapterFile) -> None:
        epoch = file.step * self._job.process.train.gradient_accumulation // self._batches_per_epoch
        tensors = {key: tensor.to(self._dtype) for key, tensor in file.tensors.items()}
        write_adapter_file(path, tensors, file_metadata(self._job, file.step, epoch))
        log.info("Saved %s", path)


def _copy_of(history: TrainingHistory) -> TrainingHistory:
    """Copy the history for the writing thread, because training appends to its lists."""
    lists = {"losses": [*history.losses], "evaluations": [*history.evaluations], "scores": [*history.scores]}
    return history.model_copy(update=lists)


def _require_finite(step: int, snapshot: checkpoint_state.Snapshot | None, files: dict[Path, _AdapterFile]) -> None:
    weights = [tensor for file in files.values() for tensor in file.tensors.values()]
    if snapshot:
        weights += [tensor for name, tensor in snapshot.tensors.items() if name.startswith("weights/")]
    if not all(_is_finite(tensor) for tensor in weights):
        raise JobError("diverged", f"The LoRA's weights are NaN or infinite at step {step}. Lower learning_rate.")


def _is_finite(tensor: Tensor) -> bool:
    """Check the tensor in NumPy, because torch would start a second pool of threads beside training's."""
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return bool(np.isfinite(tensor.numpy()).all())
