"""A tracker's process. It passes the trainer's events to the library, and exits at once when its input closes."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
from pathlib import Path

from lorapod.core.redact import Redactor
from lorapod.formats import events
from lorapod.formats.output_folder import parse_preview_key
from lorapod_trainer.tracking.protocol import EndOfRun, TrackedEvent, Tracker, TrackerReply, TrackerTask

Inbox = queue.SimpleQueue[TrackedEvent | EndOfRun | Exception]


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGINT):  # keep running, as the trainer will still send its last steps
        signal.signal(number, lambda *_: _reply(TrackerReply(kind="signal")))
    pipe = os.fdopen(os.dup(0), "rb")  # a thread that waits on sys.stdin would abort the interpreter's exit
    task: TrackerTask = pickle.load(pipe)
    inbox: Inbox = queue.SimpleQueue()

    def receive() -> None:
        try:
            while True:
                inbox.put(pickle.load(pipe))
        finally:
            os._exit(1)

    threading.Thread(target=receive, daemon=True).start()
    try:
        _track(task, inbox)
    except Exception as error:
        kind = "missing" if isinstance(error, ImportError) else "failure"
        cause = Redactor().text(str(error) or type(error).__name__)
        _reply(TrackerReply(kind=kind, text=cause[:500]))
        return 1
    return 0


def _open_tracker(task: TrackerTask, inbox: Inbox) -> Tracker:
    """Start the run. Only the tracker that is asked for is imported, as the other's library may not be installed."""
    if task.tracker == "wandb":
        from lorapod_trainer.tracking.wandb_tracker import WandbTracker

        return WandbTracker(task, on_error=inbox.put)
    from lorapod_trainer.tracking.tensorboard_tracker import TensorBoardTracker

    return TensorBoardTracker(task)


def _track(task: TrackerTask, inbox: Inbox) -> None:
    tracker = _open_tracker(task, inbox)
    redactor = Redactor()
    _reply(TrackerReply(kind="location", text=redactor.text(tracker.location)))
    while True:
        message = inbox.get()
        match message:
            case events.Step(step=step, loss=loss, seconds_per_step=seconds):
                tracker.add_numbers(step, {"loss": loss, "seconds_per_step": seconds})
            case events.Evaluated(evaluation=evaluation):
                tracker.add_numbers(evaluation.step, evaluation.metrics())
            case events.Scored(scores=scores, recommended_step=recommended_step, advice=advice):
                tracker.add_numbers(scores.step, scores.metrics())
                if scores.step:
                    tracker.add_numbers(scores.step, {"recommended_step": recommended_step})
                    tracker.add_text(scores.step, "advice", advice)
            case events.Sample(step=step, path=path, prompt=prompt):
                _, index = parse_preview_key(Path(path).name) or (step, 0)
                with contextlib.suppress(FileNotFoundError):  # a newer one has replaced it
                    tracker.add_preview(step, f"previews/{index}", Path(path), redactor.text(prompt))
            case EndOfRun(failed=failed):
                return tracker.finish(failed=failed)
            case Exception():
                raise message


def _reply(reply: TrackerReply) -> None:
    """Send a reply in one write and on a line of its own, because the libraries print to the same pipe."""
    os.write(1, f"\n{reply.model_dump_json()}\n".encode())


if __name__ == "__main__":
    sys.exit(main())
