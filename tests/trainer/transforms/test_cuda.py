"""What only a GPU can show: attention kernels, streams, pinned memory, CUDA graphs, Triton and 8-bit kernels.

The most valuable tests come first. Those that compile have "compile" in their names, so `-k` can select them.
"""

import contextlib
import dataclasses
import random

import pytest
import torch

from benchmarks import full_size
from lorapod.core.qtypes import QTYPES
from lorapod.hardware.machine import Ranks
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora_product import lora_product
from lorapod_trainer.model.attention_timing import AttentionShape, relative_error
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.train.step import Stepper
from lorapod_trainer.transforms.schemes import scheme_of
from tests.support import small

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")
PADDED_BACKENDS = ["varlen", "cudnn", "efficient"]
SHAPES = [{"expert": expert, "size": (width, 256), "text": 32} for width in (256, 384, 128) for expert in (0, 1)]


@pytest.fixture(autouse=True)
def _no_compiled_code():
    yield
    torch.compiler.reset()


def gpu_stepper(key, **choices):
    return small.stepper(key, device=GPU, dtype="bf16", **choices)


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_outcomes_agree(found, expected, cosine=0.999):
    """Compare losses and gradients. They are not equal to the bit, as some kernels add in any order."""
    for (loss, gradient), (expected_loss, expected_gradient) in zip(found, expected, strict=True):
        assert loss.item() == pytest.approx(expected_loss.item(), rel=0.02)
        assert small.cosine(gradient, expected_gradient) > cosine
        assert gradient.norm().item() == pytest.approx(expected_gradient.norm().item(), rel=max(0.05, 2 - 2 * cosine))


def outcomes(stepper, shapes):
    return [small.outcome(stepper, seed=seed, **shape) for seed, shape in enumerate(shapes)]


def assert_alike(stepper, plain, cosine=0.999, seen=()):
    """`seen` are the events of `stepper`, which must not have fallen back to a plainer way."""
    stepper.forward_backward.expect(lambda: [small.batch(stepper, **shape) for shape in SHAPES])
    found = outcomes(stepper, SHAPES)
    expected = outcomes(plain, SHAPES)
    assert small.warnings_in(seen) == []
    assert_outcomes_agree(found, expected, cosine)


def outcome_of(stepper, batch):
    loss, gradients = stepper.forward_backward.run([batch])
    weights = stepper.denoiser.parameters()
    return loss, torch.cat([gradients.get(weight, torch.zeros_like(weight)).flatten() for weight in weights])


def skip_without_fp8_products(qtype):
    if qtype == "qfloat8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This GPU has no fp8 products.")


@pytest.mark.parametrize("items", [1, 2])
@pytest.mark.parametrize(
    ("backend", "padding"),
    [("cudnn", 0), ("flash", 0), ("efficient", 0), *((backend, 87) for backend in PADDED_BACKENDS), ("varlen", 1)],
)
def test_an_attention_backend_agrees_with_the_definition(backend, padding, items):
    """The shape is that of a 4:3 photo at 1024 px in FLUX.1 and Qwen-Image."""
    text = 100 - padding if padding else 512
    shape = AttentionShape(
        items=items, image_tokens=3996, text_tokens=text, padding_tokens=padding, heads=24, head_width=128
    )
    assert relative_error(Attention(backend), shape, torch.bfloat16, GPU) < 0.02


@pytest.mark.parametrize(("rows", "rank"), [(4508, 16), (77, 4), (1, 16)])
def test_the_joined_lora_product_equals_separate_layers(rows, rank):
    """The joined product writes into strided views, which cuBLAS handles in other ways than the CPU does."""
    layers, width = 3, 3072
    torch.manual_seed(0)

    def random_matrix(height, columns):
        return (torch.randn(height, columns, device=GPU) * columns**-0.5).bfloat16()

    weight = random_matrix(layers * width, width)
    bias = random_matrix(layers * width, 1).flatten() / 100
    inputs = [random_matrix(rows, width), random_matrix(layers * rank, width), random_matrix(layers * width, rank)]
    x, down, up = (tensor.requires_grad_() for tensor in inputs)
    output = lora_product(x, weight, bias, down, up, layers, None)
    gradient = torch.randn_like(output)
    found = [output, *torch.autograd.grad(output, inputs, gradient)]

    precise = [tensor.detach().float().requires_grad_() for tensor in inputs]
    x, down, up = precise
    branches = [
        x @ own_down.T @ own_up.T for own_down, own_up in zip(down.chunk(layers), up.chunk(layers), strict=True)
    ]
    separate = x @ weight.float().T + bias.float() + torch.cat(branches, dim=1)
    expected = [separate, *torch.autograd.grad(separate, precise, gradient.float())]
    errors = [((actual - right).norm() / right.norm()).item() for actual, right in zip(found, expected, strict=True)]
    assert all(error < 0.01 for error in errors), errors


@pytest.mark.parametrize("key", small.FAMILIES)
def test_graphs_from_one_pool_replay_in_any_order_and_after_a_preview(key):
    seen = []
    stepper = gpu_stepper(key, events=seen, cuda_graph=True, whole=2)
    plain = gpu_stepper(key)
    shapes = random.Random(0).sample(SHAPES * 3, k=3 * len(SHAPES))
    stepper.forward_backward.expect(lambda: [small.batch(stepper, **shape) for shape in SHAPES])
    found = outcomes(stepper, shapes)
    expected = outcomes(plain, shapes)

    # FLUX's preset has an EMA, which a preview swaps in. It is far from these weights: its up matrices are zero.
    with torch.no_grad(), stepper.released_weights(), stepper.denoiser.for_inference():
        stepper.loss(small.batch(stepper, size=(512, 512)))
    devices.release_memory(GPU)
    for changed in (stepper, plain):  # A replay must read the weights as they are now.
        for up in changed.denoiser.parameters()[1::2]:
            up.data.neg_()
    eager_passes = []
    for transformer in stepper.denoiser.transformers.values():
        transformer.register_forward_pre_hook(lambda module, _: eager_passes.append(module))
    found += outcomes(stepper, shapes)
    expected += outcomes(plain, shapes)

    assert (small.warnings_in(seen), eager_passes) == ([], [])
    assert_outcomes_agree(found, expected)


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_a_step_with_a_nan_gradient_is_skipped_with_no_sync(optimizer, cuda_graph):
    passes = gpu_stepper("flux_dev", cuda_graph=cuda_graph).forward_backward
    train = full_size.preset_process(passes.denoiser.family.model, train={"optimizer": optimizer}).train
    stepper = Stepper(passes, train, ProcessGroup(Ranks(), GPU))
    good = small.batch(stepper)
    bad = good.map(torch.clone)
    bad.noise.view(-1)[0] = torch.nan

    def step(batch):
        """Return whether it was skipped, and then the weights, their averages and the optimiser's moments."""
        stepper.step([batch])
        state = stepper.state()
        moments = [value for own in state["optimizer"].values() for name, value in own.items() if "exp_avg" in name]
        tensors = [*state["weights"].values(), *state["ema"].values(), *moments]
        return stepper.skipped, torch.cat([tensor.detach().flatten() for tensor in tensors])

    step(good)  # This captures the graph, and gives the optimiser its state.
    with syncs_forbidden():
        flags, (before, skipped, after) = zip(*map(step, (good, bad, good)), strict=True)
    assert [flag.item() for flag in flags] == [0, 1, 0]
    assert torch.equal(skipped, before)
    assert after.isfinite().all()
    assert not torch.equal(after, before)


@pytest.mark.parametrize("lengths", [(20,), (9, 37)], ids=str)
@pytest.mark.parametrize("backend", PADDED_BACKENDS)
def test_padded_qwen_equals_unpadded(backend, lengths):
    padded = gpu_stepper("qwen_image", padded_text=True, attention=backend)
    plain = gpu_stepper("qwen_image", attention="math")
    batch = small.batch(plain, size=(256, 256), text=max(lengths), items=len(lengths))
    texts = [
        {"sequence": rows[:length]} for rows, length in zip(batch.conditioning.text["sequence"], lengths, strict=True)
    ]

    def with_texts(given, items):
        conditioning = Conditioning(plain.denoiser.family.stack_text(items), [])
        return dataclasses.replace(given, conditioning=conditioning.map(lambda tensor: tensor.to(GPU)))

    found = outcome_of(padded, with_texts(batch, texts))
    alone = []
    for index, text in enumerate(texts):
        item = batch.map(lambda tensor, index=index: tensor[index : index + 1])
        alone.append(outcome_of(plain, with_texts(item, [text])))
    mean = [torch.stack(values).mean(0) for values in zip(*alone, strict=True)]
    assert_outcomes_agree([found], [mean])


@pytest.mark.parametrize(
    ("key", "choices"),
    [
        ("flux_dev", {"attention": "cudnn"}),
        ("qwen_image", {"attention": "varlen", "padded_text": True}),
        ("wan22_14b", {"attention": "cudnn", "whole": 2}),
        ("flux_dev", {"attention": "flash", "selective": 5}),
        ("qwen_image", {"attention": "varlen", "padded_text": True, "selective": 5}),
        ("qwen_image_edit_2509", {"attention": "cudnn", "padded_text": True, "whole": 2}),
        ("wan22_14b", {"attention": "flash", "selective": 5}),
    ],
    ids=str,
)
def test_compiled_blocks_in_cuda_graphs_give_the_plain_gradients(key, choices):
    seen = []
    stepper = gpu_stepper(key, events=seen, compile=True, cuda_graph=True, **choices)
    assert_alike(stepper, gpu_stepper(key), 0.995, seen)


@pytest.mark.parametrize("key", ["flux_dev", "qwen_image"])
@pytest.mark.parametrize("qtype", ["int8", "qfloat8"])
def test_compiled_eight_bit_products_keep_the_gradients_direction(key, qtype):
    """This is how a job runs on a GPU of 24 GB."""
    skip_without_fp8_products(qtype)
    seen = []
    stepper = gpu_stepper(key, events=seen, qtype=qtype, quantized_matmul=True, compile=True, cuda_graph=True, whole=2)
    assert_alike(stepper, gpu_stepper(key), 0.98, seen)


@pytest.mark.parametrize(
    "choices",
    [
        {"whole": 2, "selective": 2},
        {"offloaded_blocks": 4, "whole": 1},
        {"idle_expert": "host", "offloaded_blocks": 3},
        {"compile": True, "offloaded_blocks": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("key", small.FAMILIES)
def test_a_technique_changes_no_gradient_and_does_not_fall_back(key, choices):
    seen = []
    stepper = gpu_stepper(key, events=seen, **choices)
    assert_alike(stepper, gpu_stepper(key), 0.995 if "compile" in choices else 0.999, seen)


@pytest.mark.parametrize("key", small.FAMILIES)
def test_a_checkpointed_block_drops_the_same_values_again(key):
    assert_alike(gpu_stepper(key, dropout=0.5, whole=2, selective=3), gpu_stepper(key, dropout=0.5))


@pytest.mark.parametrize("true_product", [False, True])
@pytest.mark.parametrize("qtype", ["int8", "qfloat8"])
def test_eight_bits_keep_the_gradients_direction(qtype, true_product):
    if true_product:
        skip_without_fp8_products(qtype)
    assert_alike(gpu_stepper("flux_dev", qtype=qtype, quantized_matmul=true_product), gpu_stepper("flux_dev"), 0.99)


@pytest.mark.parametrize("qtype", [qtype for qtype in QTYPES if qtype != "nf4"])
def test_a_gpu_rounds_as_the_cpu_does(qtype):
    """Recovery adapters offset the exact rounding. An 8-bit scale may differ in its last place."""
    scheme = scheme_of(qtype)
    weight = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    here, there = (scheme.unpack(scheme.pack(copy), torch.bfloat16).cpu() for copy in (weight, weight.to(GPU)))
    assert (here != there).float().mean() <= (0 if qtype.startswith("uint") else 0.05)


def test_four_bits_train():
    assert_alike(gpu_stepper("flux_dev", qtype="nf4", offloaded_blocks=3), gpu_stepper("flux_dev"), 0.8)


def test_an_offloaded_step_never_makes_the_host_wait():
    stepper = gpu_stepper("wan22_14b", qtype="int8", offloaded_blocks=3, idle_expert="host", whole=2)
    batches = [small.batch(stepper, expert=expert) for expert in (0, 1)]
    for batch in batches:
        stepper.step([batch])
    with syncs_forbidden():
        losses = [stepper.step([batch]) for batch in batches]
    assert torch.stack(losses).isfinite().all()
