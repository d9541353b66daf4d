"""The GPUs that a plan can be made for, with the manufacturer's figures."""

import functools
import re
from dataclasses import dataclass, replace

from lorapod.core.advice import option_name, param_name
from lorapod.core.errors import JobError
from lorapod.core.suggestions import did_you_mean
from lorapod.core.validation import format_value
from lorapod.hardware.nvml import GIB, MigProfile, mig_profile

LIST_PRICES = "RunPod's serverless list price of August 2026"
_RESERVED_GIB = 0.5  # the driver keeps this much of the memory size that a GPU's name gives
_SLOWEST_TERAFLOPS = 18  # of an RTX 3050, which is about the slowest GPU with bf16
# The words that a GPU's name may have beyond its entry's. Any other, such as "Laptop", may mean a slower GPU.
_HARMLESS_WORD = re.compile(r"nvidia|geforce|pcie|sxm\d?|hbm\w+|\d+|\d*gb|ti|super|workstation|edition")


@dataclass(frozen=True)
class GpuSpec:
    """The figures of one GPU model, from which the planner estimates memory and time."""

    name: str  # as the driver and RunPod call it
    vram_gib: float  # free on an idle GPU
    capability: tuple[int, int]  # the CUDA compute capability
    teraflops: float  # dense bf16 with fp32 accumulation
    memory_gb_per_second: float
    bus_gb_per_second: float  # from pinned memory, as PCIe delivers in practice
    link_gb_per_second: float  # between two GPUs
    usd_per_second: float | None = None  # a dated list price, for when RunPod's catalogue cannot be read
    is_listed: bool = True  # if False, the figures are another GPU's, and this one may be much slower

    @property
    def vram_bytes(self) -> int:
        return round(self.vram_gib * GIB)

    @property
    def flops(self) -> float:
        return self.teraflops * 1e12

    @property
    def surest_teraflops(self) -> float:
        """The speed that a quote may count on."""
        return self.teraflops if self.is_listed else min(self.teraflops, _SLOWEST_TERAFLOPS)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


CPU = GpuSpec("CPU", 0, (0, 0), 0.1, 10, 10, 1)
# A name gets the first entry whose key it contains, so "H100 PCIe" must come before "H100".
# The columns: name, VRAM, capability, teraflops, the bandwidths of memory, bus and link, and the price.
KNOWN_GPUS = {
    "H200": GpuSpec("NVIDIA H200", 139.5, (9, 0), 989, 4800, 45, 300, 0.00155),
    "H100 PCIe": GpuSpec("NVIDIA H100 PCIe", 79, (9, 0), 756, 2000, 45, 20, 0.00116),
    "H100 NVL": GpuSpec("NVIDIA H100 NVL", 93, (9, 0), 835, 3900, 45, 20, 0.00116),
    "H100": GpuSpec("NVIDIA H100 80GB HBM3", 79, (9, 0), 989, 3350, 45, 300, 0.00116),
    "B200": GpuSpec("NVIDIA B200", 178, (10, 0), 2250, 8000, 45, 600),
    "A100": GpuSpec("NVIDIA A100 80GB PCIe", 79, (8, 0), 312, 1935, 22, 10, 0.00076),
    "RTX PRO 6000": GpuSpec("NVIDIA RTX PRO 6000 Blackwell Server Edition", 94.5, (12, 0), 480, 1600, 45, 20),
    "L40S": GpuSpec("NVIDIA L40S", 44.3, (8, 9), 362, 864, 22, 10, 0.00053),
    "L40": GpuSpec("NVIDIA L40", 44.3, (8, 9), 181, 864, 22, 10, 0.00053),
    "RTX 6000 Ada": GpuSpec("NVIDIA RTX 6000 Ada Generation", 47.3, (8, 9), 364, 960, 22, 10, 0.00053),
    "RTX A6000": GpuSpec("NVIDIA RTX A6000", 47.3, (8, 6), 155, 768, 22, 10, 0.00034),
    "A40": GpuSpec("NVIDIA A40", 44.3, (8, 6), 150, 696, 22, 10, 0.00034),
    "RTX 5090": GpuSpec("NVIDIA GeForce RTX 5090", 31.3, (12, 0), 209, 1792, 45, 20),
    "RTX 4090": GpuSpec("NVIDIA GeForce RTX 4090", 23.5, (8, 9), 165, 1008, 22, 10, 0.00031),
    "RTX 3090": GpuSpec("NVIDIA GeForce RTX 3090", 23.5, (8, 6), 71, 936, 22, 10, 0.00019),
    "RTX A5000": GpuSpec("NVIDIA RTX A5000", 23.5, (8, 6), 111, 768, 22, 10, 0.00019),
    "L4": GpuSpec("NVIDIA L4", 22, (8, 9), 121, 300, 22, 10, 0.00019),
    "RTX A4000": GpuSpec("NVIDIA RTX A4000", 15.6, (8, 6), 77, 448, 22, 10),
}
# The rest of RunPod's catalogue. These are recognised before the GPUs above, but no message suggests them.
_OTHER_GPUS = {
    "B300": GpuSpec("NVIDIA B300 SXM6 AC", 267, (10, 3), 2250, 8000, 45, 600),
    "H200 NVL": GpuSpec("NVIDIA H200 NVL", 139.5, (9, 0), 835, 4800, 45, 20),
    "RTX PRO 6000 Max-Q": GpuSpec(
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 94.5, (12, 0), 438, 1792, 45, 20
    ),
    "RTX PRO 4500": GpuSpec("NVIDIA RTX PRO 4500 Blackwell", 31.3, (12, 0), 200, 896, 45, 20),
    "RTX 5000 Ada": GpuSpec("NVIDIA RTX 5000 Ada Generation", 31.3, (8, 9), 261, 576, 22, 10),
    "A30": GpuSpec("NVIDIA A30", 23.5, (8, 0), 165, 933, 22, 10),
    "RTX 4000 SFF Ada": GpuSpec("NVIDIA RTX 4000 SFF Ada Generation", 19.5, (8, 9), 76, 280, 22, 10),
    "RTX 4000 Ada": GpuSpec("NVIDIA RTX 4000 Ada Generation", 19.5, (8, 9), 106, 360, 22, 10),
    "RTX A4500": GpuSpec("NVIDIA RTX A4500", 19.5, (8, 6), 94, 640, 22, 10),
    "RTX 5080": GpuSpec("NVIDIA GeForce RTX 5080", 15.4, (12, 0), 112, 960, 45, 20),
    "RTX 4080": GpuSpec("NVIDIA GeForce RTX 4080", 15.5, (8, 9), 97, 717, 22, 10),
    "RTX 2000 Ada": GpuSpec("NVIDIA RTX 2000 Ada Generation", 15.5, (8, 9), 48, 224, 11, 5),
    "RTX 4070 Ti": GpuSpec("NVIDIA GeForce RTX 4070 Ti", 11.5, (8, 9), 80, 504, 22, 10),
    "RTX 3080 Ti": GpuSpec("NVIDIA GeForce RTX 3080 Ti", 11.5, (8, 6), 68, 912, 22, 10),
    "RTX 3080": GpuSpec("NVIDIA GeForce RTX 3080", 9.5, (8, 6), 59, 760, 22, 10),
    "RTX 3070": GpuSpec("NVIDIA GeForce RTX 3070", 7.5, (8, 6), 40, 448, 22, 10),
    "RTX A2000": GpuSpec("NVIDIA RTX A2000", 5.5, (8, 6), 31, 288, 22, 10),
}
_ALL_GPUS = _OTHER_GPUS | KNOWN_GPUS
HIGHEST_LIST_USD_PER_HOUR = round(3600 * max(spec.usd_per_second or 0 for spec in KNOWN_GPUS.values()), 2)


def spec_for_gpu(name: str, capability: tuple[int, int]) -> GpuSpec:
    """Return the figures for a GPU or MIG slice that the driver has named. An unlisted GPU gets mid-range ones."""
    profile = mig_profile(name)
    if profile:
        parent = spec_for_gpu(profile.parent, capability)
        return replace(_slice_of(parent, profile), name=name)
    spec = _find_by_full_name(name) or replace(KNOWN_GPUS["RTX A6000"], usd_per_second=None, is_listed=False)
    return replace(_with_named_memory(spec, name), name=name, capability=capability)


def find_gpu_spec(name: str) -> GpuSpec:
    """Find a GPU by its full name or a part such as "4090". A MIG profile may follow: "H100 MIG 3g.40gb"."""
    profile = mig_profile(name)
    gpu_name = profile.parent if profile else name
    spec = _find_by_full_name(gpu_name) or _find_by_short_name(gpu_name)
    if spec is None:
        gpu_count = option_name("gpu_count", "--set gpu_count=N")
        advice = f"{did_you_mean(gpu_name, KNOWN_GPUS)} Use one of {', '.join(KNOWN_GPUS)}.".strip()
        raise JobError(
            "invalid_request",
            f"{param_name('params.gpu')} {format_value(name)} is unknown to lorapod, or is older than Ampere. "
            f"{advice} To plan for several GPUs, also set {gpu_count}. For a MIG slice, "
            'give the GPU and the profile, as in "RTX PRO 6000 MIG 1g.24gb".',
        )
    spec = _with_named_memory(spec, gpu_name)
    if profile:
        return _slice_of(spec, profile)
    return spec


def _with_named_memory(spec: GpuSpec, name: str) -> GpuSpec:
    """Apply a smaller memory size that the name gives, as in "A100-SXM4-40GB"."""
    match = re.search(r"(\d+) ?GB", name, re.IGNORECASE)
    if match is None:
        return spec
    named_gib = int(match[1]) - _RESERVED_GIB
    return replace(spec, vram_gib=min(spec.vram_gib, named_gib))


def _slice_of(parent: GpuSpec, profile: MigProfile) -> GpuSpec:
    """Scale a GPU's figures to one MIG slice. MIG divides the bandwidth in the same shares as the memory."""
    parent_units = 4 if "rtx" in name_words(parent.name) else 7
    vram_gib = min(parent.vram_gib, profile.gigabytes - _RESERVED_GIB)
    return replace(
        parent,
        name=f"{parent.name} MIG {profile.name}",
        vram_gib=vram_gib,
        teraflops=parent.teraflops * min(1, profile.compute_units / parent_units),
        memory_gb_per_second=parent.memory_gb_per_second * vram_gib / parent.vram_gib,
        usd_per_second=None,  # a slice has its own price
    )


def _find_by_full_name(name: str) -> GpuSpec | None:
    """Return the first known GPU whose key has all its words in `name`."""
    spec = next((spec for key, spec in _ALL_GPUS.items() if name_words(key) <= name_words(name)), None)
    if spec and not all(map(_HARMLESS_WORD.fullmatch, name_words(name) - name_words(spec.name))):
        return replace(spec, usd_per_second=None, is_listed=False)
    return spec


def _find_by_short_name(name: str) -> GpuSpec | None:
    """Return the known GPU whose key is `name` once "RTX" is left out, as in "4090"."""
    return next((spec for key, spec in _ALL_GPUS.items() if name_words(key) - {"rtx"} == name_words(name)), None)


@functools.lru_cache(256)  # Each quote compares every GPU of the catalogue with every known one.
def name_words(name: str) -> frozenset[str]:
    """Return the words of a GPU's name, in lower case."""
    spaced = name.lower().replace("rtx", "rtx ")  # "RTX4090" is two words
    return frozenset(re.findall(r"[a-z0-9]+", spaced))
