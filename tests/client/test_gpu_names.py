"""Which of RunPod's GPUs a typed name rents."""

import pytest

from lorapod.client import JobError
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.runpod_api.catalog import find_gpu
from lorapod.runpod_api.rest import GpuType

H100 = GpuType(id="NVIDIA H100 80GB HBM3", name="H100 SXM", memory=80)
A100 = GpuType(id="NVIDIA A100 80GB PCIe", name="A100 PCIe", memory=80)
A100_SXM = GpuType(id="NVIDIA A100-SXM4-80GB", name="A100 SXM", memory=80)
A40 = GpuType(id="NVIDIA A40", name="A40", memory=48)
RTX_4090 = GpuType(id="NVIDIA GeForce RTX 4090", name="RTX 4090", memory=24)
CATALOG = [H100, A100_SXM, A100, A40, RTX_4090]


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("h100", H100),
        ("H100 SXM5", H100),
        ("Nvidia H100 80 GB", H100),
        ("A100-80GB", A100),
        ("a100 sxm", A100_SXM),
        ("NVIDIA A100-SXM4-80GB", A100_SXM),
        ("A40 48GB", A40),
        ("4090", RTX_4090),
        ("RTX4090", RTX_4090),
    ],
)
def test_a_name_may_be_spelt_in_many_ways(name, gpu):
    assert find_gpu(CATALOG, name) == gpu


@pytest.mark.parametrize("name", KNOWN_GPUS)
def test_each_short_name_finds_its_gpu(name):
    catalog = [GpuType(id=spec.name) for spec in KNOWN_GPUS.values()]
    assert find_gpu(catalog, name).id == KNOWN_GPUS[name].name


@pytest.mark.parametrize("name", ["A40 H100", "H100; A100", "H100 or A40", "4090 H100", "2x H100", "A100 40GB"])
def test_no_word_of_a_name_is_ignored(name):
    with pytest.raises(JobError, match="with commas between them"):
        find_gpu(CATALOG, name)
