"""Finding the checkpoint that a job resumes from. This module needs no torch."""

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
    """Return the job's fingerprint.

    A worker passes its own, because only the worker knows whether the folders that it found hold the stock weights.
    """
    process = job.process
    pretrained = pretrained_files(job.model, process).values()
    if process.fingerprint:
        return process.fingerprint
    return (
        fingerprint.of_settings(job.model, process)
        | fingerprint.of_data(process, job.datasets, fingerprint.file_digests(job.datasets), pretrained)
        | fingerprint.of_weights(job.model, process.model, job.weights)
    )


def find_checkpoint(job: TrainerJob, job_fingerprint: Fingerprint, reporter: Reporter) -> Checkpoint | None:
    """Return the newest intact checkpoint, and delete newer damaged ones. Raise if the folder is another job's."""
    outputs = job.outputs
    checkpoint = None
    damaged = []
    for path in reversed(outputs.checkpoints().values()):
        checkpoint = read_checkpoint(path)
        if checkpoint:
            break
        damaged.append(path)
    if checkpoint:
        fingerprint.require_same(checkpoint.fingerprint, job_fingerprint, outputs.folder)
    else:
        outputs.require_unfinished(outputs.keys(), outputs.folder)
    for path in damaged:
        reporter.warn(f"The checkpoint {path.name} is damaged, so it was skipped and deleted.")
        path.unlink(missing_ok=True)
    return checkpoint


def finished_save(job: TrainerJob, step: int, history: TrainingHistory) -> events.Saved | None:
    """Return the final save's event if the job ended at `step`, and all its LoRA files are there."""
    has_ended = step >= job.process.train.steps or history.has_stalled(step, job.process)
    if not has_ended:
        return None
    has_unscored_end = job.score_model and history.scores and history.scores[-1].step < step
    if job.process.validation and has_unscored_end:  # the choice of the best checkpoint is still open
        return None
    saved = events.Saved.of(step, history, final=True)
    experts = trained_experts(job.model, job.process)
    expected_steps = {job.outputs.lora(expert): step for expert in experts}
    for expert in experts:
        expected_steps[job.outputs.best_lora(expert, saved)] = saved.best_steps.get(expert.name or "", step)
    if any(step_of(path) != expected for path, expected in expected_steps.items()):
        return None
    return saved


def clear_folder(job: TrainerJob, checkpoint: Checkpoint | None, reporter: Reporter) -> None:
    """Remove what an earlier run left after the checkpoint. Without a checkpoint, its saves are moved aside."""
    outputs = job.outputs
    remove_partials(outputs.folder)
    if checkpoint is None and outputs.saves():
        moved_to = outputs.archive_previous_run()
        reporter.warn(
            "An earlier run with this name left no checkpoint to resume from. "
            f"Its files were moved to {moved_to}, and training starts at step 0."
        )
    for step, _, path in outputs.samples():
        if checkpoint is None or step > checkpoint.step:
            path.unlink(missing_ok=True)
