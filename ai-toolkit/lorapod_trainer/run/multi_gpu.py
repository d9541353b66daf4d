"""Starting one process for each GPU, through torchrun's own launcher.

The launcher is called as a function. The `torchrun` command would put the processes in sessions of their own, where
the worker could neither kill them nor receive their events.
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
from lorapod.process import liveness
from lorapod_trainer.job import TrainerJob, with_recovery
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.runtime.startup import import_training

log = logging.getLogger(__name__)


def launch(settings: Settings, job: TrainerJob, planned: PlanResult, reporter: Reporter) -> bool:
    """Train in several processes. Return False if a signal stopped them early.

    Sharded processes cannot agree on a smaller plan when one runs out of memory, so here they are all started again.
    """
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "180")  # seconds to finish a step and save after a stop
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a container's host name may not resolve
    while True:
        try:
            return _launch_once(settings, with_recovery(settings, job, planned.plan), planned, reporter)
        except JobError as error:
            if error.reason is not errors.Reason.GPU_OUT_OF_MEMORY or not planned.plan.sharded:
                raise
        saved_step = newest_precision(job.outputs.checkpoints())[0]
        planned = step_down(planned, "training", saved_step)


def _launch_once(settings: Settings, job: TrainerJob, planned: PlanResult, reporter: Reporter) -> bool:
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(planned.plan.processes)]
    receivers = [receiver for receiver, _ in pipes]
    senders = [sender for _, sender in pipes]
    failures: list[events.Failed] = []
    relay = threading.Thread(target=_relay_events, args=(receivers, reporter, failures), daemon=True)
    relay.start()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with tempfile.TemporaryDirectory() as log_folder:
            launcher = elastic_launch(_launch_config(planned.plan.processes, log_folder), _run_rank)
            is_finished_by_rank = launcher(settings, job, planned, senders)
            return all(is_finished_by_rank.values())
    except SignalException:
        return False
    except ChildFailedError as error:
        exit_codes = [failure.exitcode for failure in error.failures.values()]
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for sender in senders:
            sender.close()
        relay.join(10)
    raise _root_cause(exit_codes, failures)


def _launch_config(processes: int, log_folder: str) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        logs_specs=DefaultLogsSpecs(log_dir=log_folder),
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )


def _root_cause(exit_codes: list[int], failures: list[events.Failed]) -> JobError:
    if -signal.SIGKILL in exit_codes:
        return JobError(
            "out_of_memory", f"The system killed one of the training processes (SIGKILL). {errors.out_of_ram_message()}"
        )
    if failures:
        # When one process fails, the others follow with the general code "trainer". Prefer any other code.
        return min(failures, key=lambda failure: failure.code == "trainer").as_error()
    return JobError(
        "trainer", f"One of the training processes exited with code {exit_codes[0]}. See the worker's log for details."
    )


def _relay_events(receivers: list[Any], reporter: Reporter, failures: list[events.Failed]) -> None:
    """Pass the processes' events on until their pipes close. Failures are collected instead."""
    receiver: Any
    while receivers:
        for receiver in wait(receivers):
            try:
                event = receiver.recv()
            except (EOFError, OSError):
                receivers.remove(receiver)
                continue
            if isinstance(event, events.Failed):
                failures.append(event)
            else:
                reporter.emit(event)


def _run_rank(settings: Settings, job: TrainerJob, planned: PlanResult, senders: list[Connection]) -> bool:
    """Run the job in one of the launched processes. Only the first reports its progress, but each its failure."""
    rank = int(os.environ["RANK"])
    lock = threading.Lock()

    def emit(event: events.Event) -> None:
        if rank == 0 or isinstance(event, events.Failed | events.Working):
            with lock:  # saves are reported from a thread
                senders[rank].send(event)

    liveness.connect(emit)
    logs.configure("lorapod_trainer", quiet=rank > 0)
    # Python writes a byte to this socket for each signal, whichever handler is installed.
    signal_reader, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.fileno())
    try:
        finished = import_training().run_planned(settings, job, planned, Reporter(emit))
    except Exception as error:
        if not isinstance(error, JobError) or error.__cause__:
            log.exception("Process %d failed", rank)
        emit(events.Failed.of(as_job_error(error)))
        os._exit(1)  # an orderly exit would wait for the others
    signal.set_wakeup_fd(-1)
    if wait([signal_reader], 0):
        # A normal return would wait for the launcher, which after a signal only waits for this process to exit.
        os._exit(128 + signal.SIGTERM)
    return finished
