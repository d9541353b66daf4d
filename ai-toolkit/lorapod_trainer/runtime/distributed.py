"""The processes of one job, as torchrun's variables describe them. Alone, a process is a group of one."""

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
_PATIENCE = datetime.timedelta(hours=6)  # the others wait while the first draws previews of long clips


class NoRoomError(Exception):
    """Some process's device was full. All raise this at the same place, with their state as it was before."""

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
        """It alone saves, previews and reports."""
        return self.ranks.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """Whether each is set in any process. On the host, so that no device is waited for."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes)
        return [bool(count) for count in votes.tolist()]

    def from_first(self, make: Callable[[], _T]) -> _T:
        """Other nodes may not see the first one's disk."""
        values = [make() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(values, device=torch.device("cpu"))
        return values[0]  # type: ignore[return-value]

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, with one all-reduce."""
        if self.size > 1:
            flat = torch.cat([tensor.view(-1) for tensor in tensors])
            dist.all_reduce(flat)
            pieces = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_([tensor.view(-1) for tensor in tensors], list(pieces))

    def together(self, phase: str, work: Callable[[], _T]) -> _T:
        """Waits for all to finish `work`, which must not talk to the others."""
        results = []
        try:
            results.append(work())
        except Exception as error:
            if not memory_error(error, only=self.device):
                raise
        # Out here the failed work's tensors are free, which its traceback held.
        if self.any(not results)[0]:
            raise NoRoomError(phase)
        return results[0]


def join(fit: PlanResult) -> tuple[torch.device, ProcessGroup]:
    """Open this process's device, and meet the others if there are any."""
    ranks, name = Ranks.from_env(), fit.plan.device
    name = f"cuda:{ranks.local_rank}" if ranks.size > 1 and name != "cpu" else name
    device = open_device(name, DTYPES[fit.plan.dtype])
    use_cores(max(1, usable_cores() // ranks.local_size))
    if ranks.size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo" if name == "cpu" else "cpu:gloo,cuda:nccl", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
    return device, ProcessGroup(ranks, device)
