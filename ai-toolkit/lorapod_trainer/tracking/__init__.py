"""Sending losses, scores and previews to Weights & Biases and TensorBoard.

Each tracker runs in a process of its own, where it can neither slow nor fail the job. A thread is not enough: a hung
one cannot be killed, and a library's imports, crashes, log output and environment would all be the trainer's too.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lorapod.core import consent
from lorapod.core.redact import Redactor
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.formats import events
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.tracking.process import TrackerProcess
from lorapod_trainer.tracking.protocol import EndOfRun, TrackerTask

if TYPE_CHECKING:  # the trackers' processes import this package too
    from lorapod_trainer.job import TrainerJob

END_SECONDS = 15.0  # how long the trackers get to finish after training
STOP_SECONDS = 2.0  # the same after a stop or a failure, when the last upload or the next attempt is waiting
_KEYS_SET_BY_WORKER: dict[str, Any] = {"fingerprint": True, "seconds_left": True, "datasets": {"__all__": {"manifest"}}}


@contextlib.contextmanager
def tracked(job: "TrainerJob", run_id: str, start_step: int, reporter: Reporter) -> Iterator[None]:
    """Send the losses and previews that are reported inside the block to the trackers that the job asks for."""
    trackers: list[TrackerProcess] = []
    is_complete = False
    has_failed = True

    def forward_event(event: events.Event) -> None:
        nonlocal is_complete
        if isinstance(event, events.Saved):
            is_complete = event.final
        elif isinstance(event, events.Step | events.Evaluated | events.Sample | events.Scored):
            for tracker in trackers:
                tracker.send(event)

    with contextlib.ExitStack() as stack:
        for make_task in (_wandb_task, _tensorboard_task):
            task = make_task(job, run_id, start_step, reporter)
            if task:
                trackers.append(stack.enter_context(TrackerProcess(task, reporter)))
        try:
            with reporter.listening(forward_event):
                yield
            has_failed = False
        finally:
            is_urgent = has_failed or not is_complete or any(tracker.saw_stop for tracker in trackers)
            seconds = STOP_SECONDS if is_urgent else END_SECONDS
            for tracker in trackers:  # ask all of them to finish before waiting for any
                tracker.end(EndOfRun(failed=has_failed), seconds)


def _wandb_task(job: "TrainerJob", run_id: str, start_step: int, reporter: Reporter) -> TrackerTask | None:
    options = job.process.logging
    mode = os.environ.get("WANDB_MODE")
    has_key = bool(os.environ.get("WANDB_API_KEY", "").strip())
    is_offline = mode in ("offline", "dryrun")
    is_wanted = consent.WANDB.is_asked_for(options.use_wandb)
    if mode == "disabled" or not is_wanted:
        return None
    if not (has_key or is_offline):
        reporter.warn(
            "logging.use_wandb is true, but WANDB_API_KEY is not set. Set the key, or set WANDB_MODE=offline."
        )
        return None

    project = options.project_name
    if "project_name" not in options.model_fields_set:
        project = os.environ.get("WANDB_PROJECT") or project
    folder = None
    if is_offline:
        folder = str(absolute_path(os.environ.get("WANDB_DIR") or job.outputs.folder))
    settings = {"model_key": job.model.key, **job.process.model_dump(mode="json", exclude=_KEYS_SET_BY_WORKER)}
    redactor = Redactor()
    return TrackerTask(
        tracker="wandb",
        run_id=run_id,
        start_step=start_step,
        folder=folder,
        project=redactor.text(project),
        name=redactor.text(options.run_name or job.outputs.name),
        settings=redactor.data(settings),
    )


def _tensorboard_task(job: "TrainerJob", run_id: str, start_step: int, reporter: Reporter) -> TrackerTask | None:
    log_dir = job.process.log_dir
    if not log_dir:
        return None
    if is_link(log_dir):
        reporter.warn("log_dir is a link, so no TensorBoard logs are written. Set log_dir to a folder.")
        return None
    folder = absolute_path(log_dir) / f"{job.outputs.name}_{run_id[:8]}"
    return TrackerTask(tracker="tensorboard", run_id=run_id, start_step=start_step, folder=str(folder))
