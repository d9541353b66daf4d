"""Generating through torch's CUDA code."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lorapod.core.errors import JobError, Reason
from lorapod.core.settings import Settings
from lorapod.process.generator import Generator
from lorapod.process.standby import Standby
from tests.support import stub_gpu
from tests.support.generation import base_of, picture_of, task_of

pytestmark = pytest.mark.stub_gpu


def test_memory_returns_to_its_level_after_each_swap(deep_tiny):
    code = f"""
from pathlib import Path
from tests.support.swapping_on_gpu import swap_loras
swap_loras("wan22_14b", Path({str(deep_tiny("wan22_14b"))!r}), frames=5, steps=3)
swap_loras("qwen_image", Path({str(deep_tiny("qwen_image"))!r}))
"""
    variables = os.environ | stub_gpu.environment("h100")

    ended = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)

    assert ended.returncode == 0, ended.stderr
    assert "stub GPU:" not in ended.stderr  # It names illegal calls.
    assert len(list(Path("out").glob("*.mp4"))) == len(list(Path("out").glob("*.png"))) == 3


def test_the_process_ends_when_a_task_runs_out_of_memory(deep_tiny, monkeypatch):
    base = base_of("qwen_image", deep_tiny("qwen_image"), device="cuda:0", dtype="bf16")
    small = picture_of("small", steps=1)
    huge = picture_of("huge", steps=1, width=8192, height=8192)
    for name, value in stub_gpu.environment("4090", usable_bytes=200 * 2**20).items():
        monkeypatch.setenv(name, value)
    generator = Generator(Standby())
    run = generator.run(Settings.from_env(), task_of(base, small, huge), on_event=lambda _: None, stop=asyncio.Event())

    with pytest.raises(JobError, match="Lower width, height") as caught:
        asyncio.run(run)

    assert (caught.value.reason, generator.loaded) == (Reason.GPU_OUT_OF_MEMORY, None)
    assert list(Path("out").iterdir()) == [small.path]
