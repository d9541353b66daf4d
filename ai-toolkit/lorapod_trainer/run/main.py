"""One job from start to end: plan, device, checkpoint, and then the loop, again with a leaner plan if need be."""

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
from lorapod_trainer.run.build import Start, assembled
from lorapod_trainer.run.precompile import with_attention
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.distributed import NoRoomError, join
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.tracking import tracked
from lorapod_trainer.train import checkpoint_state, loop
from lorapod_trainer.train.optimizers import check_options

log = logging.getLogger(__name__)
_FROM_THE_WORKER: dict[str, Any] = {
    "fingerprint": True,
    "seconds_left": True,
    "save": {"save_early"},
    "datasets": {"__all__": {"manifest"}},
}


def run_job(settings: Settings, job: TrainerJob, reporter: Reporter) -> bool:
    """False if a signal stopped it early."""
    for warning in check_options(job.process.train):
        reporter.warn(warning)
    job = obtain_weights(settings, job)
    fit = plan_job(settings, job)
    with contextlib.ExitStack() as stack:
        is_started_alone = fit.machine.ranks.size == 1
        if job.precompile_folder is None and is_started_alone and fit.workload.steps_left:
            order = PrecompileTask(fit, transformer_config(job.model, job.weights))
            if running := stack.enter_context(precompiling(settings, order)):
                job = replace(job, precompile_folder=running.folder)
        if fit.plan.processes > 1 and is_started_alone:
            from lorapod_trainer.run.multi_gpu import launch

            return launch(settings, job, fit, reporter)
        return run_planned(settings, job, fit, reporter)


def run_planned(settings: Settings, job: TrainerJob, fit: PlanResult, reporter: Reporter) -> bool:
    """In this process, as one of several if torchrun has started it."""
    plans: list[Plan] = []

    def note_plan(event: events.Event) -> None:
        if isinstance(event, events.Planned):
            plans.append(event.plan)

    with devices.naming_memory_errors(), reporter.listening(note_plan):
        while True:
            start = find_start(job, fit, reporter)
            try:
                return _train(settings, with_recovery(settings, job, start.fit.plan), start, reporter)
            except NoRoomError as error:
                phase = error.phase
            except Exception as error:
                if start.group.size > 1 or not devices.memory_error(error, only=start.device):
                    raise
                phase = "training"  # in the middle of an update, so the last checkpoint is what stands
            step = start.group.from_first(lambda: newest_precision(job.outputs.checkpoints())[0])
            fit = step_down(start.fit, phase, step)
            # The backend is not timed again on a GPU that is still full, and a change of it holds.
            attention = plans[-1].model_dump(include={"attention", "spare_attention"})
            fit = replace(fit, plan=fit.plan.model_copy(update=attention))


def find_start(job: TrainerJob, fit: PlanResult, reporter: Reporter) -> Start:
    device, group = join(fit)
    fit = group.from_first(lambda: replace(fit, plan=with_attention(fit, device, job.precompile_folder)))
    fingerprint = group.from_first(lambda: resume.fingerprint_of(job))
    if checkpoint := group.from_first(lambda: resume.find_start(job, fingerprint, reporter)):
        log.info("Going on from step %d", checkpoint.step)
        if checkpoint.step > (steps := job.process.train.steps):
            reporter.warn(f"steps is {steps}, but the job had reached step {checkpoint.step} already, and ends there.")
    reporter.emit(events.Resumed(step=checkpoint.step if checkpoint else 0))
    reporter.emit(events.Planned(plan=fit.plan))
    history = group.from_first(lambda: checkpoint_state.history_in(checkpoint))
    return Start(device=device, group=group, fit=fit, fingerprint=fingerprint, checkpoint=checkpoint, history=history)


def _train(settings: Settings, job: TrainerJob, start: Start, reporter: Reporter) -> bool:
    checkpoint, group = start.checkpoint, start.group
    if checkpoint and (saved := group.from_first(lambda: resume.finished_save(job, checkpoint.step, start.history))):
        more = "validation.patience" if start.history.has_stalled(job.process) else "steps"
        log.info("%s is finished, with %d steps: raise %s to go on", job.outputs.name, checkpoint.step, more)
        reporter.emit(saved)
        return True
    log.info("%s", " ".join(start.fit.plan.reasons))
    for warning in start.fit.warnings:
        reporter.warn(warning)
    with assembled(settings, job, start, reporter) as parts, contextlib.ExitStack() as stack:
        if group.is_first:
            resume.clear_folder(job, checkpoint, reporter)
            redactor = Redactor()
            process = redactor.data(job.process.model_dump(exclude_unset=True, exclude=_FROM_THE_WORKER))
            atomic_write(job.outputs.job_file, dump_job(job.outputs.name, process, redactor.data(job.meta)).encode())
            stack.enter_context(tracked(job, start.history.run_id, parts.stepper.steps_done, reporter))
        return loop.train(job, parts, reporter)
