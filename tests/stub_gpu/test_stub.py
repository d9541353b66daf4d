"""The stub itself. Other tests and the benchmarks rely on its counts, so it must never count too little."""

import contextlib
import dataclasses
import functools
import mmap
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pynvml
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import ROOT, stub_gpu
from tests.support.stub_gpu.build import built_libraries

pytestmark = pytest.mark.stub_gpu
GIB = 2**30


def on_stub(gpu):
    """Run the decorated test's body in a new process on this GPU."""

    def decorate(body):
        def test(tmp_path):
            # The process skips Python's shutdown, which can abort just after a backward pass on the GPU.
            code = f"import os, runpy; runpy.run_path({__file__!r})[{body.__name__!r}].body(); os._exit(0)"
            command = [sys.executable, "-m", "tests.support.stub_gpu", gpu, sys.executable, "-c", code]
            variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # With torch 2.11, the compile workers can hang at exit.
            variables["XDG_CACHE_HOME"] = str(built_libraries().parents[1])  # The tests' empty home has no build.
            subprocess.run(command, cwd=ROOT, env=variables, check=True)

        test.body = body
        return test

    return decorate


def assert_counts(work, **expected):
    """The counts that are not named must be zero."""
    before = stub_gpu.counts()
    work()
    counted = dataclasses.asdict(stub_gpu.counts() - before)
    assert {name: count for name, count in counted.items() if count} == expected, counted


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


@on_stub("h100")
def test_each_kind_of_eager_work_is_counted():
    matrix = on_gpu(64, 64)
    complex_matrix = on_gpu(64, 64, dtype=torch.complex64)
    float8 = on_gpu(64, 64, dtype=torch.float8_e4m3fn)
    int8 = on_gpu(64, 64, dtype=torch.int8)
    scale = on_gpu(dtype=torch.float32)
    pixels = on_gpu(1, 8, 8, 8)
    pinned = torch.empty(64, 64, dtype=torch.bfloat16, pin_memory=True)

    for kernel in (
        matrix.sin,
        matrix.clone,
        matrix.zero_,
        complex_matrix.sgn,  # torch compiles this kernel when it is first used.
        lambda: torch._foreach_add_([matrix, pixels], 1),
        lambda: F.conv2d(pixels, pixels),
    ):
        assert_counts(kernel, launches=1, kernels=1)
    for product in (
        lambda: matrix @ matrix,
        lambda: matrix @ matrix[0],
        lambda: F.linear(matrix, matrix, matrix[0]),
        lambda: torch.bmm(pixels[0], pixels[0]),
        lambda: torch._int_mm(int8, int8.T),
        lambda: torch._scaled_mm(float8, float8.T, scale, scale, out_dtype=torch.bfloat16),
    ):
        assert_counts(product, launches=1, kernels=1, matrix_products=1)
    assert_counts(lambda: pinned.cuda(non_blocking=True), launches=1, uploaded_bytes=pinned.nbytes)
    assert_counts(pinned.cuda, launches=1, uploaded_bytes=pinned.nbytes, syncs=1)
    assert_counts(scale.item, launches=1, syncs=1)
    assert_counts(torch.cuda.synchronize, syncs=1)
    assert_counts(torch.cuda.current_stream().record_event().synchronize, syncs=1)


@on_stub("4090")
def test_kernels_of_triton_inductor_and_bitsandbytes_are_counted():
    import bitsandbytes.functional
    from torch._inductor import config as inductor_config

    matrix = on_gpu(64, 64)
    # Inductor has a static launcher of its own, and can also use Triton's.
    for is_static, function in [(True, lambda values: values.sin() + 1), (False, lambda values: values.cos() + 1)]:
        inductor_config.use_static_cuda_launcher = is_static
        compiled = torch.compile(function)
        compiled(matrix)
        assert_counts(functools.partial(compiled, matrix), launches=1, kernels=1)

    code = on_gpu(256, dtype=torch.float32)
    before = stub_gpu.counts()
    bitsandbytes.functional.quantize_blockwise(matrix, code)
    assert (stub_gpu.counts() - before).kernels >= 1


@on_stub("a100")
def test_a_graph_counts_its_kernels_at_each_replay_and_not_while_it_is_captured():
    matrix = on_gpu(64, 64)
    stream = torch.cuda.Stream()
    side_stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        matrix.mm(matrix)  # cuBLAS cannot start during a capture.

    def work():
        matrix.mm(matrix).sin()
        side_stream.wait_stream(stream)
        with torch.cuda.stream(side_stream):
            matrix.cos_()
        stream.wait_stream(side_stream)

    large = torch.cuda.CUDAGraph()
    with torch.cuda.graph(large, stream=stream):
        assert_counts(work)
    small = torch.cuda.CUDAGraph()
    with torch.cuda.graph(small, stream=stream):
        matrix.sin()

    for _ in range(2):
        assert_counts(large.replay, launches=1, graph_launches=1, kernels=3, matrix_products=1)
        assert_counts(small.replay, launches=1, graph_launches=1, kernels=1)


@on_stub("h100")
def test_graphs_are_captured_after_the_eager_steps_of_a_jobs_start():
    from lorapod.planning import precompile
    from tests.support import small
    from tests.support.precompile import h100_order, settings_with

    seen = []
    options = {"cuda_graph": True, "estimated_eager_start_bytes": GIB}
    stepper = small.stepper("flux_dev", device="cuda", dtype="bf16", events=seen, **options)
    batch = small.batch(stepper)

    def graph_launches_of_a_step():
        before = stub_gpu.counts()
        stepper.step([batch])
        return (stub_gpu.counts() - before).graph_launches

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with precompile.precompiling(settings_with("time.sleep(600)"), h100_order()) as running:
            stepper.forward_backward.expect(lambda: [batch], running.folder)
            assert [graph_launches_of_a_step() for _ in range(2)] == [0, 0]
            running.stop()
            stepper.step([batch])  # the warm-up
        assert graph_launches_of_a_step() == 1
    assert small.warnings_in(seen) == []
    assert stub_gpu.counts().illegal_calls == 0


@on_stub("5090")
def test_calls_that_would_break_a_capture_are_counted():
    matrix = on_gpu(64, 64)
    other_stream = torch.cuda.Stream()
    earlier_event = other_stream.record_event()

    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        matrix.sin()
        assert_counts(torch.cuda.current_stream().synchronize, syncs=1, illegal_calls=1)
        assert_counts(other_stream.synchronize, syncs=1, illegal_calls=1)
        assert_counts(earlier_event.wait, illegal_calls=1)
        with torch.cuda.stream(other_stream):
            assert_counts(matrix.cos_, launches=1, kernels=1, illegal_calls=1)
        with ThreadPoolExecutor(1) as other_thread:
            assert_counts(lambda: other_thread.submit(other_stream.synchronize).result(), syncs=1)


@on_stub("h100")
def test_cudnn_makes_one_plan_for_each_attention_problem():
    def new_plans(tokens, mask=None):
        query = on_gpu(1, 2, tokens, 64).requires_grad_()
        before = stub_gpu.counts()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(query, query, query, mask).sum().backward()
        return (stub_gpu.counts() - before).cudnn_plans

    assert [new_plans(128), new_plans(128), new_plans(256)] == [1, 0, 1]
    mask = on_gpu(1, 1, 1, 128, dtype=torch.bool)
    assert [new_plans(128, mask), new_plans(128, mask)] == [1, 0]


@on_stub("4090")
def test_weights_take_no_ram_on_the_gpu_or_offloaded_and_too_many_do_not_fit():
    on_gpu(1).zero_()
    ram_before = psutil.Process().memory_info().rss

    weights = on_gpu(20, GIB, dtype=torch.uint8).zero_()
    offloaded = torch.frombuffer(mmap.mmap(-1, GIB, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    torch.cuda.cudart().cudaHostRegister(offloaded.data_ptr(), GIB, 0)
    offloaded.copy_(weights[0])
    weights[1].copy_(offloaded)

    assert psutil.Process().memory_info().rss - ram_before < GIB / 10
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(4, GIB, dtype=torch.uint8)


@on_stub("h100")
def test_floats_are_read_back_small_and_a_text_encoders_mask_keeps_its_values():
    from transformers import T5Config, T5EncoderModel

    assert all(0 < value < 0.001 for value in on_gpu(3, dtype=torch.float32).tolist())

    encoder = T5EncoderModel(T5Config(vocab_size=8, d_model=16, d_ff=16, num_layers=1)).cuda()
    mask = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0]]).cuda()
    hidden = encoder(mask.clone(), attention_mask=mask).last_hidden_state
    assert [len(rows[keep.bool()]) for rows, keep in zip(hidden, mask, strict=True)] == [3, 1]


@on_stub("mig-24gb")
def test_only_a_mig_slices_own_handle_tells_its_memory():
    pynvml.nvmlInit()
    parent = pynvml.nvmlDeviceGetHandleByIndex(0)
    with pytest.raises(pynvml.NVMLError_NoPermission):
        pynvml.nvmlDeviceGetMemoryInfo(parent)
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, 0))
    assert 23 * GIB < memory.total == torch.cuda.get_device_properties(0).total_memory < 24 * GIB


def test_the_loopback_guard_and_the_python_path_reach_a_process_on_the_stub(tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "own_module.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "library"))
    # The event is raised by hand, so nothing is looked up even if the guard is missing.
    code = "import own_module, sys; sys.audit('socket.getaddrinfo', 'elsewhere')"

    variables = os.environ | stub_gpu.environment("h100")
    ended = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)

    assert "tests may talk only to loopback" in ended.stderr


@on_stub("h100")
def test_capturing_again_for_a_leaner_plan_leaves_no_more_memory_in_use():
    from lorapod_trainer.transforms.graphs import CudaRecorder

    matrix = on_gpu(64, 64)

    def memory_after_a_capture():
        recorder = CudaRecorder()
        with recorder.on_own_stream():
            matrix.mm(matrix)
            recorder.record(lambda: matrix.mm(matrix))
        return torch.cuda.memory_allocated()

    assert memory_after_a_capture() == memory_after_a_capture()
