"""A tracker's process, which hands it the trainer's events. It ends at once when its input closes."""

import contextlib
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
from pathlib import Path

from lorapod.core.redact import Redactor
from lorapod.formats import events
from lorapod.formats.output_folder import preview_slot
from lorapod_trainer.tracking.protocol import End, Point, Reply, Tracker, TrackerTask

Inbox = queue.SimpleQueue[Point | End | Exception]
_MODULES = {"wandb": "wandb_run", "tensorboard": "tensorboard_run"}


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGINT):  # the trainer has yet to report its last steps
        signal.signal(number, lambda *_: _reply(Reply(kind="signal")))
    pipe = os.fdopen(os.dup(0), "rb")  # a thread that waits on sys.stdin would abort the interpreter's exit
    order: TrackerTask = pickle.load(pipe)
    inbox: Inbox = queue.SimpleQueue()

    def receive() -> None:
        try:
            while True:
                inbox.put(pickle.load(pipe))
        finally:
            os._exit(1)

    threading.Thread(target=receive, daemon=True).start()
    try:
        _track(order, inbox)
    except Exception as error:
        kind = "missing" if isinstance(error, ImportError) else "failure"
        _reply(Reply(kind=kind, text=Redactor().text(str(error) or type(error).__name__)[:500]))
        return 1
    return 0


def _track(order: TrackerTask, inbox: Inbox) -> None:
    tracker: Tracker = importlib.import_module(f"{__package__}.{_MODULES[order.tracker]}").Run(order, inbox.put)
    redactor = Redactor()
    _reply(Reply(kind="place", text=redactor.text(tracker.place)))
    while True:
        match message := inbox.get():
            case events.Step(step=step, loss=loss, seconds_per_step=seconds):
                tracker.add_numbers(step, {"loss": loss, "seconds_per_step": seconds})
            case events.Evaluated(evaluation=evaluation):
                tracker.add_numbers(evaluation.step, evaluation.metrics())
            case events.Sample(step=step, path=path, prompt=prompt):
                _, index = preview_slot(Path(path).name) or (step, 0)
                with contextlib.suppress(FileNotFoundError):  # a newer one has replaced it
                    tracker.add_preview(step, f"previews/{index}", Path(path), redactor.text(prompt))
            case End(failed=failed):
                return tracker.finish(failed=failed)
            case Exception():
                raise message


def _reply(reply: Reply) -> None:
    """In one write and on a line of its own, as the libraries print to the same pipe."""
    os.write(1, f"\n{reply.model_dump_json()}\n".encode())


if __name__ == "__main__":
    sys.exit(main())
