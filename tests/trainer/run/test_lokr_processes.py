"""A LoKr job whose work is spread over processes."""

import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch._dynamo.utils import counters

from lorapod.config.job_file import dump_job
from lorapod.core.settings import Settings
from lorapod.formats.diffusers_folder import read_config
from lorapod.planning.precompile import PrecompileTask
from lorapod_trainer.job import obtain_weights, plan_job
from lorapod_trainer.run import precompile
from tests.support import ROOT
from tests.trainer.run.test_multi_gpu import TRAIN


def assert_same_lokr(*paths):
    """Compare the matrices that start at zero."""
    actual, expected = (
        torch.cat([tensors[key].flatten() for key in sorted(tensors) if key.endswith(("lokr_w2", "lokr_w2_b"))])
        for tensors in map(safetensors.torch.load_file, paths)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.long
def test_two_sharded_processes_match_one_process(make_job, run, tmp_path):
    options = {"name": "n", "network_type": "lokr", "lora_rank": None, "batch_size": 2, "learning_rate": 0.1}
    options |= {"train": TRAIN | {"gradient_checkpointing": True}, "save": {"dtype": "fp32"}}
    block = make_job(**options, output_path="sharded", num_processes=2).process.model_dump(exclude_unset=True)
    block["model"]["shard"] = True
    (tmp_path / "job.yaml").write_text(dump_job("n", block, {}))

    command = [sys.executable, ROOT / "ai-toolkit" / "run.py", tmp_path / "job.yaml"]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)

    assert_same_lokr(tmp_path / "sharded" / "n" / "n.safetensors", run(**options).outputs.saves()[None][0])


@pytest.mark.compiler
def test_a_job_finds_the_graph_that_was_compiled_ahead_and_learns_the_same(make_job, run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    options = {"network_type": "lokr", "network": {"lokr_factor": 8}, "resolution": [64, 96], "steps": 8}
    options |= {"learning_rate": 0.01, "train": TRAIN | {"gradient_checkpointing": False}, "save": {"dtype": "fp32"}}
    job = obtain_weights(Settings.from_env(), make_job("wan21_1b", model={"compile": True}, **options))
    task = PrecompileTask(plan_job(Settings.from_env(), job), read_config(job.weights["transformer"]))
    monkeypatch.setattr(precompile, "read_task", lambda folder: task)
    precompile.compile_ahead(tmp_path, 0)
    torch.compiler.reset()
    counters.clear()

    compiled = run("wan21_1b", model={"compile": True}, **options)
    torch.compiler.reset()

    lookups = counters["aot_autograd"]
    assert (compiled.warnings, lookups["autograd_cache_hit"], lookups["autograd_cache_miss"]) == ([], 1, 0)
    assert_same_lokr(*(done.outputs.saves()[None][0] for done in (compiled, run("wan21_1b", **options))))
