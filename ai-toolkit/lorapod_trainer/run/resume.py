"""Which checkpoint a job goes on from. Needs no torch."""

from lorapod.config.checks import trained_experts
from lorapod.core.files import remove_partials
from lorapod.formats import events
from lorapod.formats.checkpoint import Checkpoint, Fingerprint, read_checkpoint
from lorapod.formats.lora_file import pretrained_files, step_of
from lorapod.formats.metrics import TrainingHistory
from lorapod.run_state import fingerprint
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.runtime.reporter import Reporter


def fingerprint_of(job: TrainerJob) -> Fingerprint:
    """A worker passes its own, as only it knows whether the folders that it found hold the stock weights."""
    process, pretrained = job.process, pretrained_files(job.model, job.process).values()
    return process.fingerprint or (
        fingerprint.of_settings(job.model, process)
        | fingerprint.of_data(process, job.datasets, fingerprint.file_digests(job.datasets), pretrained)
        | fingerprint.of_weights(job.model, process.model, job.weights)
    )


def find_start(job: TrainerJob, own: Fingerprint, reporter: Reporter) -> Checkpoint | None:
    """The newest whole checkpoint. Raises if the folder belongs to another job."""
    outputs, start, damaged = job.outputs, None, []
    for path in reversed(outputs.checkpoints().values()):
        if start := read_checkpoint(path):
            fingerprint.require_same(start.fingerprint, own, outputs.folder)
            break
        damaged.append(path)
    else:
        outputs.require_unfinished(outputs.keys(), outputs.folder)
    for path in damaged:
        reporter.warn(f"The checkpoint {path.name} is damaged, and was passed over.")
        path.unlink(missing_ok=True)
    return start


def finished_save(job: TrainerJob, step: int, history: TrainingHistory) -> events.Saved | None:
    """If the job ended with its checkpoint of `step`, and its files are all there."""
    saved, experts = events.Saved.of(step, history, final=True), trained_experts(job.model, job.process)
    files = {job.outputs.lora(expert): step for expert in experts}
    files |= {job.outputs.pick(expert, saved): saved.picks.get(expert.name or "", step) for expert in experts}
    has_ended = step >= job.process.train.steps or history.has_stalled(job.process)
    return saved if has_ended and all(step_of(path) == at for path, at in files.items()) else None


def clear_folder(job: TrainerJob, start: Checkpoint | None, reporter: Reporter) -> None:
    """Of whatever an earlier run left beyond `start`."""
    outputs = job.outputs
    remove_partials(outputs.folder)
    if start is None and outputs.saves():
        aside = outputs.set_aside()
        reporter.warn(
            f"A run with no checkpoint had this name: its files are now in {aside}; this one starts at step 0."
        )
    for step, _, path in outputs.samples():
        if start is None or step > start.step:
            path.unlink(missing_ok=True)
