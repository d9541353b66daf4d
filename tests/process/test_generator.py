"""The worker's holder of the generating process. Most tests give it a stand-in that runs each prompt as code."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError, Reason
from lorapod.core.settings import Settings
from lorapod.demo import MODEL as TOY
from lorapod.formats import events
from lorapod.formats.generation import AppliedLora, Base, GenerationPlan, Placement
from lorapod.formats.generation_events import Generated, Timed
from lorapod.process import generator as generator_module
from lorapod.process.generator import Generator
from lorapod.process.standby import Standby
from tests.support import eventually
from tests.support.generation import base_of, picture_of, pixels_of, random_lora, task_of
from tests.support.handler import alive

STAND_IN = """
import json, os, signal, sys, time
from pathlib import Path
from lorapod.formats import events
emit = events.open_emitter()
assert json.loads(sys.stdin.readline()) == ["--generate"]
exits_on_next_task = False
for line in sys.stdin:
    if exits_on_next_task:
        sys.exit(1)
    if "is refused" not in line:
        emit(events.Phase(name="generating"))
    emit(events.Warned(message=str(os.getpid())))
    last = events.TaskDone(result="null")
    exec(json.loads(line)["pictures"][0]["request"]["prompt"])
    emit(last)
"""
HANG = "time.sleep(600)"


@pytest.fixture
def generator():
    generator = Generator(Standby())
    yield generator
    asyncio.run(generator.unload())


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A base for the stand-in, whose transformer is a single file."""
    (tmp_path / "trainer" / "lorapod_trainer").mkdir(parents=True)
    (tmp_path / "trainer" / "run.py").write_text(STAND_IN)
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(tmp_path / "trainer"))
    (tmp_path / "vae").mkdir()
    (tmp_path / "model.safetensors").write_text("weights")
    weights = dict.fromkeys(("vae", "text_encoder", "tokenizer"), tmp_path / "vae")
    weights["transformer"] = tmp_path / "model.safetensors"
    return Base(model="wan21_1b", weights=weights, plan=GenerationPlan(placement=Placement(device="cpu", dtype="fp32")))


def run(generator, task, on_event=lambda event: None, stop=None):
    asyncio.run(generator.run(Settings.from_env(), task, on_event=on_event, stop=stop or asyncio.Event()))


def pid_after(generator, base, code=""):
    """Run code in the stand-in, and return its process id."""
    seen = []
    run(generator, task_of(base, picture_of("a", prompt=code)), seen.append)
    return int(seen[-1].message)


def test_the_process_is_reused_until_its_placement_or_its_files_change(generator, base, caplog):
    caplog.set_level(logging.INFO)
    first = pid_after(generator, base)
    tiled = base.model_copy(update={"plan": base.plan.model_copy(update={"tiled_shapes": ((96, 64, 1),)})})
    assert pid_after(generator, tiled, "print('a line of the log')  # " + "longer than a pipe " * 10**4) == first
    assert "a line of the log" in caplog.messages
    assert (generator.loaded, generator.placement_of(base.model, base.weights)) == (tiled, base.plan.placement)

    Path("model.safetensors").write_text("other weights")
    assert generator.placement_of(base.model, base.weights) is None
    second = pid_after(generator, base)
    Path("vae/config.json").write_text("{}")
    third = pid_after(generator, base)
    plan = GenerationPlan(placement=Placement(device="cpu", dtype="bf16"))
    fourth = pid_after(generator, base.model_copy(update={"plan": plan}))

    assert [alive(pid) for pid in (first, second, third, fourth)] == [False, False, False, True]
    asyncio.run(generator.unload())
    assert (alive(fourth), generator.loaded) == (False, None)


def test_a_process_that_has_died_between_tasks_is_replaced(generator, base):
    first = pid_after(generator, base)
    os.kill(first, signal.SIGKILL)
    eventually(lambda: generator.loaded is None)
    second = pid_after(generator, base, "exits_on_next_task = True")

    assert len({first, second, pid_after(generator, base)}) == 3


def test_only_a_bad_input_leaves_the_process_alive(generator, base):
    with pytest.raises(JobError):
        pid_after(generator, base, "last = events.Failed(code='invalid_request', message='it is refused')")
    assert (generator.loaded, generator.placement_of(base.model, base.weights)) == (base, None)
    pid = pid_after(generator, base)
    with pytest.raises(JobError, match="a bad LoRA"):
        pid_after(generator, base, "last = events.Failed(code='invalid_request', message='a bad LoRA')")
    assert pid_after(generator, base) == pid

    with pytest.raises(JobError, match=r"GPU ran out of memory\. Lower width, height or num_frames") as caught:
        pid_after(generator, base, "last = events.Failed(code='out_of_memory', message='', reason='gpu_out_of_memory')")
    assert (caught.value.reason, alive(pid)) == (Reason.GPU_OUT_OF_MEMORY, False)
    with pytest.raises(JobError, match=r"The generating process exited with code 3.*last words"):
        pid_after(generator, base, "print('last words'); sys.exit(3)")


def test_a_stop_or_a_failing_listener_ends_the_process(generator, base):
    task = task_of(base, picture_of("a", prompt=HANG))
    stop = asyncio.Event()
    pid = pid_after(generator, base)
    with pytest.raises(StoppedError):
        run(generator, task, lambda event: stop.set(), stop)
    assert not alive(pid)

    pid = pid_after(generator, base)
    with pytest.raises(ZeroDivisionError):
        run(generator, task, lambda event: 1 / 0)
    assert (alive(pid), generator.loaded) == (False, None)


def test_a_task_that_stalls_is_ended(generator, base, monkeypatch):
    pid = pid_after(generator, base)
    monkeypatch.setenv("LORAPOD_STALL_SECONDS", "0.2")
    with pytest.raises(JobError, match="stalled"):
        pid_after(generator, base, HANG)
    assert not alive(pid)


def test_the_machine_is_not_measured_while_the_process_holds_memory(generator, base, monkeypatch):
    measured = []
    real = generator_module.this_machine
    monkeypatch.setattr(generator_module, "this_machine", lambda device: measured.append(device) or real(device))
    idle = asyncio.run(generator.idle_machine("cpu"))
    pid_after(generator, base)

    assert asyncio.run(generator.idle_machine("cpu")) is idle
    asyncio.run(generator.unload())
    asyncio.run(generator.idle_machine("cpu"))
    assert len(measured) == 2


def test_the_process_dies_with_its_worker(base):
    code = """
import asyncio, os, pathlib
from lorapod.core.settings import Settings
from lorapod.formats.generation import GenerationTask
from lorapod.process.generator import Generator
from lorapod.process.standby import Standby
def die(event):
    if event.event == "warning":
        print(event.message, flush=True)
        os.kill(os.getpid(), 9)
task = GenerationTask.from_line(pathlib.Path("task.json").read_text())
asyncio.run(Generator(Standby()).run(Settings.from_env(), task, on_event=die, stop=asyncio.Event()))
"""
    Path("task.json").write_text(task_of(base, picture_of("a", prompt=HANG)).to_line())
    pid = int(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE).stdout)

    eventually(lambda: not alive(pid))


def test_the_real_process_swaps_loras_and_gives_the_bits_of_a_fresh_engine(generator):
    from lorapod_trainer.inference.engine import Engine
    from lorapod_trainer.runtime.reporter import Reporter

    base = base_of("flux_dev", TOY)
    one, other = (random_lora("flux_dev", TOY, f"lora{seed}", seed=seed) for seed in (1, 2))
    first, warm, fresh = picture_of("first", one), picture_of("warm", other), picture_of("fresh", other)
    missing = AppliedLora(name="missing", files={"transformer": Path("missing.safetensors")})
    seen = []

    run(generator, task_of(base, first), seen.append)
    assert [event.name for event in seen if isinstance(event, events.Phase)] == [
        "starting", "encoding", "loading", "generating"
    ]  # fmt: skip
    with pytest.raises(JobError, match=r"missing\.safetensors does not exist"):
        run(generator, task_of(base, picture_of("bad", missing)))
    seen.clear()
    run(generator, task_of(base, warm), seen.append)

    assert {event.part for event in seen if isinstance(event, Timed)} == {"swapping", "encoding", "sampling", "saving"}
    assert [event.index for event in seen if isinstance(event, Generated)] == [0]
    Engine(base, Reporter(lambda event: None)).run(task_of(base, fresh))
    assert np.array_equal(pixels_of(warm), pixels_of(fresh))
    assert not np.array_equal(pixels_of(first), pixels_of(warm))
