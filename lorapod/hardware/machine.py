"""What a job may use: its cards, and the RAM and cores of its container rather than of the host."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.hardware import nvml
from lorapod.hardware.device import card_indexes
from lorapod.hardware.gpu_table import CPU, GpuSpec, card_for
from lorapod.hardware.nvml import GIB


@dataclass(frozen=True)
class Ranks:
    """A process's place among those that torchrun has started, in all and on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Ranks":
        """WORLD_SIZE alone is no sign of torchrun: a cluster's pods have it set."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
            return cls()
        return cls(
            int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        )


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: str
    card: GpuSpec
    cards: int  # on this node
    free_bytes: int  # on the fullest of them; for the CPU, the free RAM
    ram_bytes: int  # free
    cores: int
    ranks: Ranks = Ranks()  # of processes that are running already

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


def this_machine(device: str) -> Machine:
    """A `device` of "cuda" means all cards, and "cuda:1" that one."""
    ram, cores, ranks = free_ram(), usable_cores(), Ranks.from_env()
    if device == "cpu":
        return Machine(device=device, card=CPU, cards=1, free_bytes=ram, ram_bytes=ram, cores=cores, ranks=ranks)
    indexes = range(ranks.local_size) if ranks.size > 1 else card_indexes(device)
    found = list(filter(None, map(nvml.read_gpu, indexes)))
    if len(found) < len(indexes):
        raise JobError(
            "gpu", f"torchrun started {len(indexes)} processes here, with {len(found)} GPU(s): lower --nproc-per-node."
        )
    card = min((card_for(each.name, each.capability) for each in found), key=lambda each: each.flops)
    free = min(map(nvml.free_memory, found, indexes))
    return Machine(device=device, card=card, cards=len(found), free_bytes=free, ram_bytes=ram, cores=cores, ranks=ranks)


def named_machine(card: GpuSpec, count: int) -> Machine:
    """The host is assumed: for each card 8 cores, and 32 GiB of RAM or as much as its VRAM."""
    ram = count * max(32 * GIB, card.vram_bytes)
    return Machine(device="cuda", card=card, cards=count, free_bytes=card.vram_bytes, ram_bytes=ram, cores=8 * count)


def free_ram(root: Path = Path("/")) -> int:
    """Cached files count as free."""
    try:
        free = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = (
        ("", "memory.max", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for controller, limit, usage, prefix in versions:
        for folder in _cgroups(root, controller):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                most, used, stat = int((folder / limit).read_text()), int((folder / usage).read_text()), {}
                with contextlib.suppress(OSError):
                    stat = _table(folder / "memory.stat")
                cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                free = min(free, most - used + cached)
    return free


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for folder in _cgroups(root, controller):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, any of which may set the limit. Version 2 has no controller."""
    mount, own = root / "sys/fs/cgroup" / controller, Path()
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/")) if controller in controllers.split(",") else own
    yield from (mount / folder for folder in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines()) if words[1:]}
