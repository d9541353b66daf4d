"""One job from start to end: plan it, open the device, find its checkpoint, and train.

If memory runs out, the job continues from its last checkpoint with a plan that needs less.
"""

import contextlib
import logging
from dataclasses import replace
from typing import Any

from lorapod.config.job_file import dump_job
from lorapod.core.files import atomic_write
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.checkpoint import newest_precision
from lorapod.formats.plan import Plan
from lorapod.planning.job_plan import transformer_config
from lorapod.planning.planner import PlanResult, step_down
from lorapod.planning.precompile import PrecompileTask, precompiling
from lorapod_trainer.job import TrainerJob, obtain_weights, plan_job, with_recovery
from lorapod_trainer.run import resume
from lorapod_trainer.run.build import StartingPoint, build_parts
from lorapod_trainer.run.precompile import with_attention
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.distributed import DeviceFullError, join_group
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.tracking import tracked
from lorapod_trainer.train import checkpoint_state, loop
from lorapod_trainer.train.optimizers import check_options

log = logging.getLogger(__name__)
_KEYS_SET_BY_WORKER: dict[str, Any] = {
    "fingerprint": True,
    "seconds_left": True,
    "save": {"save_early"},
    "datasets": {"__all__": {"manifest"}},
}


def run_job(settings: Settings, job: TrainerJob, reporter: Reporter) -> bool:
    """Train a job, in this process or in one for each GPU. Return False if a signal stopped it early."""
    reporter.warn_all(check_options(job.process.train))
    job = obtain_weights(settings, job)
    planned = plan_job(settings, job)
    with contextlib.ExitStack() as stack:
        is_started_alone = planned.machine.ranks.size == 1
        if job.precompile_folder is None and is_started_alone and planned.workload.steps_left:
            task = PrecompileTask(planned, transformer_config(job.model, job.weights))
            compilers = stack.enter_context(precompiling(settings, task))
            if compilers:
                job = replace(job, precompile_folder=compilers.folder)
        if planned.plan.processes > 1 and is_started_alone:
            from lorapod_trainer.run.multi_gpu import launch

            return launch(settings, job, planned, reporter)
        return run_planned(settings, job, planned, reporter)


def run_planned(settings: Settings, job: TrainerJob, planned: PlanResult, reporter: Reporter) -> bool:
    """Train in this process, which may be one of several. Return False if a signal stopped it early."""
    plans: list[Plan] = []

    def record_plan(event: events.Event) -> None:
        if isinstance(event, events.Planned):
            plans.append(event.plan)

    with devices.naming_memory_errors(), reporter.listening(record_plan):
        while True:
            start = find_start(job, planned, reporter)
            try:
                return _train(settings, with_recovery(settings, job, start.planned.plan), start, reporter)
            except DeviceFullError as error:
                phase = error.phase
            except Exception as error:
                if start.group.size > 1 or not devices.memory_error(error, only=start.device):
                    raise
                phase = "training"  # an update may be half done, so training resumes from the last checkpoint
            step = start.group.from_first(lambda: newest_precision(job.outputs.checkpoints())[0])
            planned = step_down(start.planned, phase, step)
            # Keep the latest attention backend. The GPU is too full to time them again, and a change must last.
            attention = plans[-1].model_dump(include={"attention", "spare_attention"})
            planned = replace(planned, plan=planned.plan.model_copy(update=attention))


def find_start(job: TrainerJob, planned: PlanResult, reporter: Reporter) -> StartingPoint:
    """Open the device, choose the attention backend, and find the checkpoint to resume from."""
    device, group = join_group(planned)
    planned = group.from_first(lambda: replace(planned, plan=with_attention(planned, device, job.precompile_folder)))
    fingerprint = group.from_first(lambda: resume.fingerprint_of(job))
    checkpoint = group.from_first(lambda: resume.find_checkpoint(job, fingerprint, reporter))
    if checkpoint:
        log.info("Resuming from step %d", checkpoint.step)
        steps = job.process.train.steps
        if checkpoint.step > steps:
            reporter.warn(
                f"steps is {steps}, but the job had reached step {checkpoint.step} already. "
                f"The job ends at step {checkpoint.step}."
            )
    reporter.emit(events.Resumed(step=checkpoint.step if checkpoint else 0))
    reporter.emit(events.Planned(plan=planned.plan))
    history = group.from_first(lambda: checkpoint_state.read_history(checkpoint))
    return StartingPoint(
        device=device, group=group, planned=planned, fingerprint=fingerprint, checkpoint=checkpoint, history=history
    )


def _train(settings: Settings, job: TrainerJob, start: StartingPoint, reporter: Reporter) -> bool:
    if _report_if_finished(job, start, reporter):
        return True
    log.info("%s", " ".join(start.planned.plan.reasons))
    reporter.warn_all(start.planned.warnings)
    with build_parts(settings, job, start, reporter) as parts, contextlib.ExitStack() as stack:
        if start.group.is_first:
            resume.clear_folder(job, start.checkpoint, reporter)
            _write_job_file(job)
            stack.enter_context(tracked(job, start.history.run_id, parts.stepper.steps_done, reporter))
        return loop.train(job, parts, reporter)


def _report_if_finished(job: TrainerJob, start: StartingPoint, reporter: Reporter) -> bool:
    """If an earlier run has finished the job, report its final save again and return True."""
    checkpoint = start.checkpoint
    if checkpoint is None:
        return False
    saved = start.group.from_first(lambda: resume.finished_save(job, checkpoint.step, start.history))
    if saved is None:
        return False
    fix = "Set validation.patience to 0" if start.history.has_stalled(checkpoint.step, job.process) else "Raise steps"
    log.info("%s is finished, with %d steps. %s to train further.", job.outputs.name, checkpoint.step, fix)
    reporter.emit(saved)
    return True


def _write_job_file(job: TrainerJob) -> None:
    """Write the job's settings beside its outputs, with secrets masked."""
    redactor = Redactor()
    process = job.process.model_dump(exclude_unset=True, exclude=_KEYS_SET_BY_WORKER)
    text = dump_job(job.outputs.name, redactor.data(process), redactor.data(job.meta))
    atomic_write(job.outputs.job_file, text.encode())
