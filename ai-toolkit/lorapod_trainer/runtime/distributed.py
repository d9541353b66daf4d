"""The processes of one job, as torchrun's variables describe them. A single process is a group of one."""

import atexit
import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lorapod.hardware.machine import Ranks, usable_cores
from lorapod.planning.planner import PlanResult
from lorapod_trainer.runtime.devices import DTYPES, memory_error, open_device, use_cores

_T = TypeVar("_T")
_TIMEOUT = datetime.timedelta(hours=6)  # the others wait while the first generates previews of long clips


class DeviceFullError(Exception):
    """A process ran out of device memory. All processes raise this at the same place, with their state unchanged."""

    def __init__(self, phase: str) -> None:
        super().__init__(phase)
        self.phase = phase


@dataclass(frozen=True)
class ProcessGroup:
    ranks: Ranks
    device: torch.device

    @property
    def size(self) -> int:
        return self.ranks.size

    @property
    def is_first(self) -> bool:
        """Return whether this is the process that saves, writes previews and reports."""
        return self.ranks.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """Return for each flag whether it is set in any process. This runs on the host, and waits for no device."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes)
        return [bool(count) for count in votes.tolist()]

    def from_first(self, make: Callable[[], _T]) -> _T:
        """Call `make` in the first process, and return its result in all. Other machines may not see its disk."""
        values = [make() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(values, device=torch.device("cpu"))
        return values[0]  # type: ignore[return-value]

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the processes. It takes one all-reduce."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.view(-1) for tensor in tensors])
        dist.all_reduce(flat)
        pieces = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_([tensor.view(-1) for tensor in tensors], list(pieces))

    def together(self, phase: str, work: Callable[[], _T]) -> _T:
        """Run `work` and wait for all processes. If any ran out of memory, all raise DeviceFullError.

        `work` must not communicate with the other processes.
        """
        results = []
        try:
            results.append(work())
        except Exception as error:
            if not memory_error(error, only=self.device):
                raise
        # This is outside the `except` block, whose traceback keeps the failed work's tensors alive.
        (has_any_failed,) = self.any(not results)
        if has_any_failed:
            raise DeviceFullError(phase)
        return results[0]


def join_group(planned: PlanResult) -> tuple[torch.device, ProcessGroup]:
    """Open this process's device, and connect to the other processes if there are any."""
    ranks = Ranks.from_env()
    name = planned.plan.device
    if ranks.size > 1 and name != "cpu":
        name = f"cuda:{ranks.local_rank}"
    device = open_device(name, DTYPES[planned.plan.dtype])
    use_cores(max(1, usable_cores() // ranks.local_size))
    if ranks.size > 1 and not dist.is_initialized():
        backend = "gloo" if name == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return device, ProcessGroup(ranks, device)
