"""Weights & Biases and TensorBoard, each in a process of its own, where it can neither slow nor fail the job."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lorapod.core.redact import Redactor
from lorapod.core.settings import absolute
from lorapod.core.urls import is_link
from lorapod.formats import events
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.tracking.feed import Feed
from lorapod_trainer.tracking.protocol import End, TrackerTask

if TYPE_CHECKING:  # the trackers' processes import this package too
    from lorapod_trainer.job import TrainerJob

END_SECONDS = 15.0
STOP_SECONDS = 2.0  # the last upload to the store, or the next try, is waiting
_NOT_SETTINGS: dict[str, Any] = {"fingerprint": True, "seconds_left": True, "datasets": {"__all__": {"manifest"}}}


@contextlib.contextmanager
def tracked(job: "TrainerJob", run_id: str, start_step: int, reporter: Reporter) -> Iterator[None]:
    """The block's losses and previews go to the trackers that the job asks for."""
    feeds: list[Feed] = []
    complete, failed = False, True

    def listen(event: events.Event) -> None:
        nonlocal complete
        if isinstance(event, events.Saved):
            complete = event.final
        elif isinstance(event, events.Step | events.Evaluated | events.Sample):
            for feed in feeds:
                feed.send(event)

    with contextlib.ExitStack() as stack:
        for order in _orders(job, run_id, start_step, reporter):
            feeds.append(stack.enter_context(Feed(order, reporter)))
        try:
            with reporter.listening(listen):
                yield
            failed = False
        finally:
            hurry = failed or not complete or any(feed.saw_stop for feed in feeds)
            for feed in feeds:  # all are told before any is waited for
                feed.end(End(failed=failed), STOP_SECONDS if hurry else END_SECONDS)


def _orders(job: "TrainerJob", run_id: str, start_step: int, reporter: Reporter) -> Iterator[TrackerTask]:
    process, options, redactor = job.process, job.process.logging, Redactor()
    common: dict[str, Any] = {"run_id": run_id, "start_step": start_step}
    mode, has_key = os.environ.get("WANDB_MODE"), bool(os.environ.get("WANDB_API_KEY", "").strip())
    offline = mode in ("offline", "dryrun")
    if options.use_wandb and not (has_key or offline or mode == "disabled"):
        reporter.warn("logging.use_wandb is true, but WANDB_API_KEY is not set: set it, or WANDB_MODE=offline.")
    elif mode != "disabled" and (has_key if options.use_wandb is None else options.use_wandb):
        named = "project_name" in options.model_fields_set
        project = options.project_name if named else os.environ.get("WANDB_PROJECT") or options.project_name
        settings = {"model_key": job.model.key, **process.model_dump(mode="json", exclude=_NOT_SETTINGS)}
        yield TrackerTask(
            tracker="wandb",
            folder=str(absolute(os.environ.get("WANDB_DIR") or job.outputs.folder)) if offline else None,
            project=redactor.text(project),
            name=redactor.text(options.run_name or job.outputs.name),
            settings=redactor.data(settings),
            **common,
        )
    if process.log_dir and is_link(process.log_dir):
        reporter.warn("log_dir is a link, which TensorBoard is not written to: give a folder.")
    elif process.log_dir:
        folder = absolute(process.log_dir) / f"{job.outputs.name}_{run_id[:8]}"
        yield TrackerTask(tracker="tensorboard", folder=str(folder), **common)
