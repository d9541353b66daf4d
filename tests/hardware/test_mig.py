"""MIG slices, and GPUs whose memory NVML does not report."""

import asyncio

import pynvml
import pytest

from lorapod.core.errors import JobError
from lorapod.hardware.device import gpu_indexes
from lorapod.hardware.gpu_table import KNOWN_GPUS, find_gpu_spec, spec_for_gpu
from lorapod.hardware.machine import this_machine
from lorapod.hardware.nvml import GIB, gpu_report, read_gpu, wait_for_vram_release
from lorapod.worker.startup import gpu_is_free
from tests.support import nvml
from tests.support.handler import send

PRO_6000 = "NVIDIA RTX PRO 6000 Blackwell Server Edition"


@pytest.fixture
def mig(gpu):
    """A 24 GB slice of an RTX PRO 6000. The slices before it belong to other containers."""
    gpu.name = PRO_6000
    gpu.capability = (12, 0)
    gpu.slices = {2: nvml.mig_slice(gpu, "1g.24gb", gib=23.5)}
    return gpu.slices[2]


@pytest.fixture
def cuda_answers(tmp_path, monkeypatch):
    """Set the statement that `torch.cuda.mem_get_info` runs in child processes."""

    def install(statement):
        (tmp_path / "torch.py").write_text(f"class cuda:\n    def mem_get_info(index):\n        {statement}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return install


@pytest.mark.parametrize("is_privileged", [False, True])
@pytest.mark.parametrize("visible", [None, "0", "GPU-0", "MIG-1g.24gb"])
def test_a_slice_has_its_own_name_and_memory_however_it_is_selected(gpu, mig, monkeypatch, visible, is_privileged):
    gpu.is_privileged = is_privileged
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = this_machine("cuda")
    assert machine.gpu.name == f"{PRO_6000} MIG 1g.24gb"
    assert machine.gpu.capability == (12, 0)
    assert machine.free_bytes == 23.5 * GIB
    assert gpu_report() == {"available": True, "name": mig.name, "total_gb": 23.5, "free_gb": 23.5}


def test_a_job_uses_only_the_first_of_several_slices(gpu, mig, monkeypatch):
    gpu.slices[3] = nvml.mig_slice(gpu, "2g.48gb", gib=47)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2g.48gb,MIG-1g.24gb")
    assert gpu_indexes("cuda") == [0]
    assert this_machine("cuda").free_bytes == 47 * GIB


def test_a_job_on_a_slice_gets_the_plan_that_is_quoted_for_it(mig):
    here = send({"action": "plan", "model": "flux_dev"})["plan"]
    quoted = send({"action": "plan", "model": "flux_dev", "params": {"gpu": "RTX PRO 6000 MIG 1g.24gb"}})["plan"]
    whole = send({"action": "plan", "model": "flux_dev", "params": {"gpu": "RTX PRO 6000"}})["plan"]
    assert here["budget_bytes"] == quoted["budget_bytes"] < 23.5 * GIB < whole["budget_bytes"]


def test_leaked_memory_shows_on_a_slice(mig):
    mig.free = lambda: 4 * GIB
    assert not asyncio.run(wait_for_vram_release(23 * GIB, 0, seconds=0))
    with pytest.raises(RuntimeError, match=r"Only 4\.0 GiB"):
        gpu_is_free()


@pytest.mark.parametrize(
    ("name", "gib", "compute", "bandwidth"),
    [
        (f"{PRO_6000} MIG 1g.24gb", 23.5, 1 / 4, 1 / 4),
        (f"{PRO_6000} MIG 2g.48gb", 47.5, 1 / 2, 1 / 2),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 39.5, 3 / 7, 1 / 2),
        ("NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb", 39.5, 1 / 7, 1 / 2),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19.5, 3 / 7, 1 / 2),
    ],
)
def test_a_slice_has_its_share_of_the_gpu(name, gib, compute, bandwidth):
    whole = find_gpu_spec(name.partition(" MIG")[0])
    for spec in (find_gpu_spec(name), spec_for_gpu(name, whole.capability)):
        assert spec.vram_gib == gib
        assert spec.usd_per_second is None
        assert spec.teraflops / whole.teraflops == pytest.approx(compute)
        assert spec.memory_gb_per_second / whole.memory_gb_per_second == pytest.approx(bandwidth, rel=0.02)


def test_a_slice_whose_memory_is_refused_gets_no_more_than_its_profile_names(mig):
    mig.free = lambda: nvml.refuse(pynvml.NVML_ERROR_NO_PERMISSION)
    assert 21 * GIB < this_machine("cuda").free_bytes < 23.5 * GIB


def test_a_gpu_that_does_not_support_mig_is_whole(gpu, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda handle: nvml.refuse(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert not read_gpu().is_mig_slice
    assert this_machine("cuda").gpu == KNOWN_GPUS["H100"]


def test_cuda_is_asked_for_memory_that_nvml_does_not_report(gpu, cuda_answers):
    gpu.free = lambda: nvml.refuse(pynvml.NVML_ERROR_NOT_SUPPORTED)
    cuda_answers(f"return {11 * GIB}, {12 * GIB}")
    assert this_machine("cuda").free_bytes == 11 * GIB
    assert gpu_report()["total_gb"] is None


def test_memory_that_nothing_reports_is_an_error(gpu, cuda_answers):
    gpu.slices = {}
    gpu.is_privileged = True
    cuda_answers("raise RuntimeError('No CUDA GPUs are available')")
    with pytest.raises(JobError, match="Neither NVML nor CUDA reports the memory") as raised:
        this_machine("cuda")
    assert raised.value.code == "gpu"
