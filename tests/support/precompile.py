"""An order to compile ahead, and a script that stands in for the processes that would carry it out."""

from dataclasses import replace
from pathlib import Path

from benchmarks import default_job
from lorapod.models import MODELS
from lorapod.planning.cards import named_card
from lorapod.planning.machine import named_machine
from lorapod.planning.planner import make_plan
from lorapod.process.precompile import Order
from lorapod.settings import Settings


def h100_order(**machine):
    job = default_job.workload(MODELS["flux_dev"], default_job.PHOTOS["square"])
    return Order(make_plan(job, replace(named_machine(named_card("H100"), 1), **machine)), {})


def settings_with(script):
    Path("run.py").write_text(f"import sys, time\nfrom pathlib import Path\n{script}")
    return replace(Settings.from_env(), ai_toolkit_dir=Path.cwd())
