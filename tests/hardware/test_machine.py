import os

import pytest

from lorapod.hardware.machine import Ranks, free_ram, this_machine, usable_cores
from lorapod.hardware.nvml import GIB
from tests.support.intake import write_folder

HOST = {"proc/meminfo": f"MemTotal: {2**30} kB\nMemAvailable: {500 * 2**20} kB\n"}
MEMORY_STAT = f"anon 5\nactive_file {GIB}\ninactive_file {2 * GIB}\n"
CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": f"{32 * GIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{5 * GIB}\n",
    "sys/fs/cgroup/pod/memory.stat": MEMORY_STAT,
    "sys/fs/cgroup/pod/cpu.max": "765000 100000\n",
}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n",  # a container sees its group as the root
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{32 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{5 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": MEMORY_STAT.replace("\n", "\ntotal_"),
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "800000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
NO_LIMIT = CGROUP_V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2**63),
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
}


@pytest.mark.parametrize(
    ("files", "gib", "cores"), [(CGROUP_V2, 30, 8), (CGROUP_V1, 30, 8), (NO_LIMIT, 500, 128), ({}, 500, 128)]
)
def test_the_containers_limits_count_and_not_the_hosts(tmp_path, monkeypatch, files, gib, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128))
    write_folder(tmp_path, {name: text.encode() for name, text in (HOST | files).items()})
    assert free_ram(tmp_path) == gib * GIB
    assert usable_cores(tmp_path) == cores


def test_all_gpus_count_unless_one_is_named(gpu):
    gpu.count = 3
    free_gib = iter([70, 70, 70, 70, 60, 70, 50])  # three readings to count the GPUs, three to measure them, then one
    gpu.free = lambda: next(free_gib) * GIB

    all_gpus = this_machine("cuda")
    assert all_gpus.gpu_count == 3
    assert all_gpus.free_bytes == 60 * GIB

    one_gpu = this_machine("cuda:2")
    assert one_gpu.gpu_count == 1
    assert one_gpu.free_bytes == 50 * GIB


def test_a_clusters_own_variables_are_no_sign_of_torchrun():
    cluster = {"WORLD_SIZE": "16", "MASTER_ADDR": "node-0"}
    assert Ranks.from_env(cluster) == Ranks()
    torchrun = cluster | {"RANK": "9", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}
    assert Ranks.from_env(torchrun) == Ranks(rank=9, size=16, local_rank=1, local_size=8)
