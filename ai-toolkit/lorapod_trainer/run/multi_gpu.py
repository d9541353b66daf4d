"""Starting one process for each card, through torchrun's own launcher.

It is called as a function, not as the command, which would put the processes in sessions of their own: beyond
the reach of the worker's kill, and without its events.
"""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import uuid
from multiprocessing.connection import Connection, wait
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from lorapod.core import errors
from lorapod.core import log as logs
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.checkpoint import newest_precision
from lorapod.planning.planner import PlanResult, step_down
from lorapod_trainer.job import TrainerJob, with_recovery
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.runtime.startup import import_training

log = logging.getLogger(__name__)


def launch(settings: Settings, job: TrainerJob, fit: PlanResult, reporter: Reporter) -> bool:
    """False if a signal stopped it early. Sharded processes cannot agree to step down, so that is done here."""
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "180")  # seconds to end a step and save, at a stop
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a container's host name may not resolve
    while True:
        try:
            return _launch_once(settings, with_recovery(settings, job, fit.plan), fit, reporter)
        except JobError as error:
            if error.reason is not errors.Reason.GPU_OUT_OF_MEMORY or not fit.plan.sharded:
                raise
        fit = step_down(fit, "training", newest_precision(job.outputs.checkpoints())[0])


def _launch_once(settings: Settings, job: TrainerJob, fit: PlanResult, reporter: Reporter) -> bool:
    outlets, inlets = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(fit.plan.processes)), strict=True)
    failures: list[events.Failed] = []
    relay = threading.Thread(target=_relay, args=(list(outlets), reporter, failures), daemon=True)
    relay.start()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with tempfile.TemporaryDirectory() as folder:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=fit.plan.processes,
                logs_specs=DefaultLogsSpecs(log_dir=folder),
                run_id=uuid.uuid4().hex,
                rdzv_backend="c10d",
                rdzv_endpoint="127.0.0.1:0",
                local_addr="127.0.0.1",
                max_restarts=0,
            )
            return all(elastic_launch(config, _run_rank)(settings, job, fit, inlets).values())
    except SignalException:
        return False
    except ChildFailedError as error:
        codes = [failure.exitcode for failure in error.failures.values()]
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for inlet in inlets:
            inlet.close()
        relay.join(10)
    if -signal.SIGKILL in codes:
        raise JobError("out_of_memory", f"A card's process was killed by the kernel (SIGKILL). {errors.OUT_OF_RAM}")
    # The others then fail for its sake, with no known cause.
    if failure := min(failures, key=lambda each: each.code == "trainer", default=None):
        raise failure.as_error()
    raise JobError("trainer", f"A card's process exited with code {codes[0]}; the worker's log has the rest.")


def _relay(outlets: list[Any], reporter: Reporter, failures: list[events.Failed]) -> None:
    outlet: Any
    while outlets:
        for outlet in wait(outlets):
            try:
                event = outlet.recv()
            except (EOFError, OSError):
                outlets.remove(outlet)
            else:
                failures.append(event) if isinstance(event, events.Failed) else reporter.emit(event)


def _run_rank(settings: Settings, job: TrainerJob, fit: PlanResult, inlets: tuple[Connection, ...]) -> bool:
    rank, lock = int(os.environ["RANK"]), threading.Lock()

    def emit(event: events.Event) -> None:
        if rank == 0 or isinstance(event, events.Failed):
            with lock:  # saves are reported from a thread
                inlets[rank].send(event)

    logs.configure("lorapod_trainer", quiet=rank > 0)
    signals, noting = socket.socketpair()
    noting.setblocking(False)
    signal.set_wakeup_fd(noting.fileno())
    try:
        finished = import_training().run_planned(settings, job, fit, Reporter(emit))
    except Exception as error:
        if not isinstance(error, JobError) or error.__cause__:
            log.exception("Process %d failed", rank)
        emit(events.Failed.of(as_job_error(error)))
        os._exit(1)  # an orderly exit would wait for the others
    signal.set_wakeup_fd(-1)
    if wait([signals], 0):  # torch would have it wait for a launcher that, once stopped, only waits for its exit
        os._exit(128 + signal.SIGTERM)
    return finished
