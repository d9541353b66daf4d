"""The benchmarks that need what a test run lacks, at tiny size."""

import json
import shutil

import pytest
import torch
import transformers

from benchmarks import branch, full_size, gpu, gpu_steps, kernels, peer, random_model
from benchmarks.bare import BareLoop
from benchmarks.gpu_scenario import Scenario
from lorapod.core.settings import Settings
from lorapod.formats.diffusers_folder import is_whole
from lorapod.models import MODELS
from lorapod.planning.shared_cache import shared_folder
from lorapod_trainer.runtime.distributed import DeviceFullError
from tests.support import ROOT, small
from tests.support.handler import send
from tests.support.tiny_flux import T5_SIZE


@pytest.fixture
def benchmark_gpu(tmp_path, capsys, monkeypatch):
    """Run a command of `benchmarks.gpu` on tiny models. Return its exit status, its output and its figures."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(command, *options):
        status = gpu.main([command, "--tiny", "--out", str(tmp_path / "out"), "--minutes", "60", *options])
        (figures,) = (tmp_path / "out").glob(f"{command}-*.json")
        return status, capsys.readouterr().out, json.loads(figures.read_bytes())

    return run


@pytest.mark.long
def test_the_gpu_benchmark_times_a_request_and_its_timings_correct_a_quote(benchmark_gpu, tmp_path):
    status, printed, figures = benchmark_gpu("job", "--model", "wan22_14b", "--steps", "1")
    assert status == 0, printed
    assert printed.startswith("A trial with tiny models, whose figures mean nothing")
    job = figures["job"]
    assert (len(job["loras"]), job["preview_rounds"]) == (2, 1)
    assert 1 <= job["steps"] < 2000
    buckets = figures["buckets"]["buckets"]
    assert {(128, 128), (144, 112), (112, 144)} < {tuple(bucket["size"]) for bucket in buckets}
    assert all(bucket["measured_seconds"] > 0 < bucket["estimated_seconds"] for bucket in buckets)

    # Another job on a model of the same sizes finds the file in the worker's shared folder.
    scenario = Scenario(model=MODELS["wan22_14b"], device="cpu", is_tiny=True, folder=tmp_path)
    scenario.write_photos()
    scenario.write_weights()
    params = scenario.params() | {"model_path": str(scenario.weights)}
    request = {"action": "plan", "model": "wan22_14b", "params": params}
    before = send(request)["quote"]
    shutil.copytree(tmp_path / "out", shared_folder(Settings.from_env()), dirs_exist_ok=True)
    after = send(request)["quote"]
    assert (before["measured_jobs"], after["measured_jobs"]) == (0, 1)
    measured = job["phases"]["training"] / job["steps"] * 2000 + job["phases"].get("evaluating", 0)
    assert after["parts"]["training"] == pytest.approx(measured, rel=0.02)


@pytest.mark.long
def test_the_gpu_benchmark_compares_steps_with_a_bare_loop(benchmark_gpu):
    status, printed, figures = benchmark_gpu("steps", "--model", "qwen_image")
    assert status == 0, printed
    assert [bucket["bare_seconds"] > 0 for bucket in figures["buckets"]["buckets"]] == [True] * 3


def test_the_gpu_benchmark_needs_a_gpu_and_keeps_to_its_time(benchmark_gpu, capsys):
    with pytest.raises(SystemExit):
        gpu.main(["job", "--out", "out"])
    assert "There is no CUDA GPU" in capsys.readouterr().err
    status, printed, figures = benchmark_gpu("memory", "--minutes", "0")
    assert (status, printed.count("was not measured"), list(figures)) == (1, 2, ["setup"])


def test_a_part_that_fails_does_not_stop_the_gpu_benchmark(benchmark_gpu, monkeypatch):
    def full(*_):
        raise DeviceFullError("training")

    monkeypatch.setattr(full_size, "stepper_for", full)
    status, printed, _ = benchmark_gpu("products")
    assert status == 1
    assert [line for line in printed.splitlines() if line.startswith("MISSED")] == [
        "MISSED: 8-bit products failed.",
        "MISSED: 8-bit weights failed.",
    ]


@pytest.mark.long
def test_the_gpu_benchmark_times_both_kinds_of_eight_bits(benchmark_gpu):
    status, printed, figures = benchmark_gpu("products")
    assert status == 0, printed
    plans = [figures[name]["plan"] for name in ("8-bit products", "8-bit weights")]
    assert [plan["quantized_matmul"] for plan in plans] == [True, False]
    assert all(plan["qtype"] for plan in plans)


@pytest.mark.parametrize(
    ("seconds", "peak", "missed"), [(0.3, 10, []), (0.4, 10, ["slower than its goal"]), (0.3, 11, ["peak memory"])]
)
def test_the_gpu_benchmark_reports_a_slow_step_and_a_peak_above_the_plan(seconds, peak, missed):
    bucket = gpu_steps.TimedBucket(
        size=(1024, 1024),
        tokens=4096,
        estimated_seconds=0.3,
        measured_seconds=seconds,
        slowest_seconds=seconds,
        goal_seconds=0.35,
    )
    timed = gpu_steps.TimedSteps(
        plan=full_size.plain_plan(5, estimated_peak_bytes={"loading": 5, "training": 10}),
        buckets=[bucket],
        warm_up_seconds=0,
        late_compiles=0,
        is_finite=True,
        allocated_bytes=peak,
        reserved_bytes=peak,
        warnings=[],
    )
    found = gpu_steps.misses(timed, check_goals=True)
    assert all(part in text for part, text in zip(missed, found, strict=True))


def test_a_random_text_encoder_loads_whole_and_only_its_layers_are_zeros(tmp_path):
    with torch.device("meta"):
        empty = transformers.T5EncoderModel(transformers.T5Config(vocab_size=100, **T5_SIZE))
    random_model.write_text_encoder(empty, tmp_path)
    assert is_whole("text_encoder", tmp_path)
    encoder, report = transformers.T5EncoderModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not encoder.encoder.block[0].layer[0].SelfAttention.q.weight.any()
    output = encoder(torch.arange(100)[None]).last_hidden_state
    assert output.float().std().item() == pytest.approx(1, abs=0.1)


def test_kernels_are_summed_by_their_kind():
    names = ["nvjet_tst_256x128", "cudnn_generated_sdpa_sm90", "triton_poi_fused_cudnn_attention_add", "sm90_xmma_gemm"]
    found = kernels.summary(zip(names, [0.1, 0.05, 0.02, 0.2], strict=True))
    assert found == "4 kernels take 0.370 s: matrix products 0.300, attention 0.050, the rest 0.020"


@pytest.mark.parametrize("key", small.FAMILIES)
def test_the_bare_loop_trains_a_lora_of_its_own_on_the_same_frozen_weights(key):
    own = small.stepper(key)
    before = small.outcome(own)
    bare = BareLoop(own, small.batch(own), 4)
    bare()
    own_weights = {weight.data_ptr() for each in own.denoiser.transformers.values() for weight in each.parameters()}
    assert all(weight.data_ptr() in own_weights for weight in bare.model.parameters() if not weight.requires_grad)
    assert any(weight.any() for name, weight in bare.model.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(small.outcome(own), before, rtol=0, atol=0)


def test_the_lora_branch_moves_and_keeps_less_than_pefts():
    own, *others = branch.added_costs().values()
    assert all(own.moved_bytes < 0.75 * other.moved_bytes for other in others)
    assert own.kept_bytes == 2 * branch.RANK * (branch.TOKENS + 2 * branch.WIDTH)  # the low rank, and two casts


@pytest.mark.long
def test_the_peer_benchmark_times_any_trainer_that_reads_the_example(tmp_path, capsys):
    """lorapod's trainer stands in for the checkout."""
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
