"""The benchmarks that need what a test run lacks, at tiny size."""

import argparse
import contextlib
import shutil
import time

import pytest
import torch

from benchmarks import branch, gpu, kernels, peer
from benchmarks.bare import BareLoop
from lorapod_trainer.group import NoRoomError
from tests.support import ROOT, small

TINY = argparse.Namespace(tiny=True, device=torch.device("cpu"), minutes=60, steps=1, pairs=1, only=None)


@pytest.mark.long
def test_the_gpu_benchmark_runs_every_case_and_calls_no_trial_a_measurement(capsys):
    assert gpu.main(["--tiny", "--pairs", "1", "--steps", "1", "--minutes", "60"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("A trial on the CPU, whose figures mean nothing")
    assert (printed.count(" GB ("), printed.count(" s, ratio ")) == (4, 3)


def test_the_gpu_benchmark_needs_a_card_and_keeps_to_its_time(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert gpu.main(["--tiny", "--minutes", "0"]) == 1
    printed = capsys.readouterr()
    assert ("There is no CUDA card" in printed.err, printed.out.count("not measured")) == (True, 7)


@pytest.mark.parametrize(("part", "cases"), [("speeds", 3), ("caps", 4)])
def test_the_gpu_benchmark_runs_one_part_alone(capsys, part, cases):
    gpu.main(["--tiny", "--minutes", "0", "--only", part])
    assert capsys.readouterr().out.count("not measured") == cases


def test_kernels_are_summed_by_their_kind():
    names = ["nvjet_tst_256x128", "cudnn_generated_sdpa_sm90", "triton_poi_fused_cudnn_attention_add", "sm90_xmma_gemm"]
    found = kernels.summary(zip(names, [0.1, 0.05, 0.02, 0.2], strict=True))
    assert found == "4 kernels take 0.370 s: matrix products 0.300, attention 0.050, the rest 0.020"


def test_a_case_that_fails_does_not_stop_the_gpu_benchmark(monkeypatch):
    def full(*_):
        raise NoRoomError("training")

    monkeypatch.setattr(gpu.full_size, "stepper_for", full)
    found = list(gpu.findings(TINY, time.monotonic()))
    assert [each.missed and "NoRoomError" in each.text for each in found] == [True] * 7


@pytest.mark.parametrize("peak", [2**40, 1])
def test_the_gpu_benchmark_reports_an_estimate_that_is_far_from_the_peak(monkeypatch, peak):
    monkeypatch.setattr(gpu, "_watching", lambda device: contextlib.nullcontext(gpu._Watched(peak_bytes=peak)))
    assert gpu.check_cap("flux_dev", 24, TINY).missed


@pytest.mark.parametrize("key", small.FAMILIES)
def test_the_bare_loop_trains_a_lora_of_its_own_on_the_same_frozen_weights(key):
    ours = small.stepper(key)
    before = small.outcome(ours)
    bare = BareLoop(ours, small.batch(ours), 4)
    bare()
    assert bare.model.proj_out.weight.data_ptr() in {
        each.proj_out.weight.data_ptr() for each in ours.denoiser.transformers.values()
    }
    assert any(weight.any() for name, weight in bare.model.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(small.outcome(ours), before, rtol=0, atol=0)


def test_the_lora_branch_moves_and_keeps_less_than_pefts():
    ours, *others = branch.added_costs().values()
    assert all(ours.moved_bytes < 0.75 * other.moved_bytes for other in others)
    assert ours.kept_bytes == 2 * branch.RANK * (branch.TOKENS + 2 * branch.WIDTH)  # the low rank, and two casts


@pytest.mark.long
def test_the_peer_benchmark_times_any_trainer_that_reads_the_example(tmp_path, capsys):
    """Our own trainer plays the checkout."""
    example = tmp_path / "checkout" / "config" / "examples" / "train_lora_flux_24gb.yaml"
    example.parent.mkdir(parents=True)
    shutil.copy(ROOT / "presets" / "flux_dev.yaml", example)
    shutil.copy(ROOT / "ai-toolkit" / "run.py", tmp_path / "checkout")
    options = "--dtype fp32 --layers 1 --heads 2 --resolution 64 --steps 3 --pairs 1"
    (runs,) = peer.measure(peer.parse(["--peer", str(tmp_path / "checkout"), *options.split()]))
    assert all(min(vars(runs[name]).values()) > 0 for name in ("peer", "same"))
    assert min(runs["warm"].step, runs["warm"].start, runs["cold"].start) > 0
    slow = {"peer": peer.Run(100 * runs["cold"].start, 1e3, 1e6)}
    assert (peer.compare([runs | slow]), peer.compare([runs | {"peer": runs["same"]}])) == (True, False)
