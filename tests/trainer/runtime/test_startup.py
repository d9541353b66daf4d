"""What the trainer's process sets up before its first step."""

import subprocess
import sys

import pytest

from tests.support import ROOT


def printed(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "ai-toolkit", text=True).split()


def test_threads_beside_the_step_start_no_team_of_their_own():
    code = """
import torch
from concurrent.futures import ThreadPoolExecutor
from lorapod_trainer.runtime.devices import use_cores
torch.set_num_threads(4)
use_cores(3)
print(ThreadPoolExecutor(1).submit(torch.get_num_threads).result(), torch.get_num_threads())
"""
    assert printed(code) == ["1", "3"]


@pytest.mark.long
def test_the_imports_leave_out_the_compiler_and_leave_it_usable():
    code = """
import sys
from lorapod_trainer.runtime.startup import import_training
import_training("flux")
print("torch._inductor.compile_fx" in sys.modules)
import torch
print(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.tensor(0)).item())
"""
    assert printed(code) == ["False", "1"]
