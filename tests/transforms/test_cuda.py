"""What only a card can show: streams, pinned memory, graphs, Triton and the 8-bit kernels."""

import pytest
import torch

from lorapod.qtypes import QTYPES
from lorapod_trainer.transforms.schemes import scheme_of
from tests.support import small

pytestmark = pytest.mark.gpu
CARD = "cuda:0"


def stepper(key, **choices):
    return small.stepper(key, device=CARD, dtype="bf16", **choices)


def assert_alike(made, plain, cosine=0.999):
    """Not to the bit, as some kernels add in any order."""
    for seed, (expert, size) in enumerate([(0, 256), (0, 384), (1, 256), (0, 256), (1, 256)]):
        options = {"expert": expert, "size": (size, 256), "text": 32, "seed": seed}
        (loss, gradient), (plain_loss, plain_gradient) = (small.outcome(each, **options) for each in (made, plain))
        assert loss.item() == pytest.approx(plain_loss.item(), rel=0.02)
        assert small.cosine(gradient, plain_gradient) > cosine


@pytest.mark.parametrize(
    "choices",
    [
        {"whole": 2, "selective": 2},
        {"offloaded_blocks": 4, "whole": 1},
        {"idle_expert": "host", "offloaded_blocks": 3},
        {"cuda_graph": True, "whole": 2},
        {"compile": True, "offloaded_blocks": 3},
        {"compile": True, "cuda_graph": True, "selective": 5},
    ],
    ids=str,
)
@pytest.mark.parametrize("key", small.FAMILIES)
def test_a_technique_changes_no_gradient_and_does_not_fall_back(key, choices):
    seen = []
    made = stepper(key, events=seen, **choices)
    assert_alike(made, stepper(key), 0.995 if "compile" in choices else 0.999)
    assert small.warnings_in(seen) == []
    torch.compiler.reset()


@pytest.mark.parametrize("key", small.FAMILIES)
def test_a_checkpointed_block_drops_the_same_values_again(key):
    assert_alike(stepper(key, dropout=0.5, whole=2, selective=3), stepper(key, dropout=0.5))


@pytest.mark.parametrize("true_product", [False, True])
@pytest.mark.parametrize("qtype", ["int8", "qfloat8"])
def test_eight_bits_keep_the_gradients_direction(qtype, true_product):
    if true_product and qtype == "qfloat8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no fp8 products")
    assert_alike(stepper("flux_dev", qtype=qtype, quantized_matmul=true_product), stepper("flux_dev"), 0.99)


@pytest.mark.parametrize("qtype", [qtype for qtype in QTYPES if qtype != "nf4"])
def test_a_card_rounds_as_the_cpu_does(qtype):
    """Recovery adapters offset the exact rounding. An 8-bit scale may differ in its last place."""
    scheme, weight = scheme_of(qtype), torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    here, there = (scheme.unpack(scheme.pack(each), torch.bfloat16).cpu() for each in (weight, weight.to(CARD)))
    assert (here != there).float().mean() <= (0 if qtype.startswith("uint") else 0.05)


def test_four_bits_train():
    assert_alike(stepper("flux_dev", qtype="nf4", offloaded_blocks=3), stepper("flux_dev"), 0.8)


def test_an_offloaded_step_never_makes_the_host_wait():
    made = stepper("wan22_14b", qtype="int8", offloaded_blocks=3, idle_expert="host", whole=2)
    batches = [small.batch(made, expert=expert) for expert in (0, 1)]
    for batch in batches:
        made.step([batch])
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [made.step([batch]) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()
