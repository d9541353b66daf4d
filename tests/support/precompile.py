"""An order to compile ahead, and a script that stands in for the processes that would carry it out."""

from dataclasses import replace
from pathlib import Path

from benchmarks import default_job
from lorapod.core.settings import Settings
from lorapod.hardware.gpu_table import find_gpu_spec
from lorapod.hardware.machine import assumed_machine
from lorapod.models import MODELS
from lorapod.planning.planner import make_plan
from lorapod.planning.precompile import PrecompileTask


def h100_order(**machine):
    job = default_job.workload(MODELS["flux_dev"], default_job.PHOTOS["square"])
    return PrecompileTask(make_plan(job, replace(assumed_machine(find_gpu_spec("H100"), 1), **machine)), {})


def settings_with(script):
    Path("run.py").write_text(f"import sys, time\nfrom pathlib import Path\n{script}")
    return replace(Settings.from_env(), ai_toolkit_dir=Path.cwd())
