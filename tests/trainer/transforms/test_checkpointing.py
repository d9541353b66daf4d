import collections

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lorapod.models import MODELS
from lorapod_trainer.transforms import checkpointing
from tests.support import small

PRODUCTS_IN_LAYER = 2  # the frozen one and the LoRA's first; its second is added in place


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


@pytest.mark.long_but("flux_dev-0.3")
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("key", small.FAMILIES)
def test_any_mix_gives_the_same_bits_and_runs_again_only_what_it_names(key, dropout):
    activation = "gelu" if MODELS[key].family in ("flux", "wan", "qwen") else "silu"
    attentions_in_block = {"wan22_14b": 2, "qwen_image_21": 3}.get(key, 1)  # 2.1: target, text and control
    repeated_selectively = int(key == "qwen_image_21")  # the text's own attention is small, and is not kept

    def run(whole, selective):
        stepper = small.stepper(key, whole=whole, selective=selective, dropout=dropout)
        with _Calls() as calls:
            result = small.outcome(stepper)
        return result, calls.counts["_scaled_dot_product_flash_attention_for_cpu"], calls.counts[activation]

    expected, attentions, mlps = run(0, 0)
    assert expected[1].any()
    for whole, selective in [(5, 0), (2, 0), (0, 5), (1, 3)]:
        result, more_attentions, more_mlps = run(whole, selective)
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert more_attentions == attentions + whole * attentions_in_block + selective * repeated_selectively
        assert whole + selective <= more_mlps - mlps <= 2 * (whole + selective)


@pytest.mark.parametrize("key", small.FAMILIES)
def test_a_block_that_keeps_its_mlp_output_does_not_repeat_that_product(key):
    def run(**checkpointing):
        stepper = small.stepper(key, **checkpointing)
        with _Calls() as calls:
            result = small.outcome(stepper)
        return result, calls.counts["addmm"] + calls.counts["mm"]

    expected, whole_products = run(whole=small.BLOCKS)
    result, products = run(selective=small.BLOCKS, keeps_mlp_output=True)

    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    mlps = {"flux_dev": 2 * 2 + 3, "flux2_klein_4b": 2 * 2 + 3, "qwen_image_edit_2509": 2 * 5}
    assert whole_products - products == mlps.get(key, 5) * PRODUCTS_IN_LAYER


def test_each_bucket_gets_its_own_count(key="wan22_14b"):
    stepper = small.stepper(key)
    plan, (bucket,) = stepper.denoiser.plan, stepper.denoiser.plan.buckets
    buckets = [
        bucket.model_copy(update={"tokens": n, "checkpointed_blocks": k}) for n, k in ((16, 0), (24, 1), (64, 4))
    ]
    stepper.denoiser.plan = plan.model_copy(update={"buckets": buckets})
    for size, count in [((64, 64), 0), ((128, 128), 4), ((96, 64), 1), ((80, 64), 1), ((32, 32), 0), ((256, 128), 4)]:
        with _Calls() as calls:
            small.outcome(stepper, size=size)
        assert calls.counts["gelu"] == 1 + small.BLOCKS + count  # the text's embedder has one too


@pytest.mark.parametrize("key", small.FAMILIES)
def test_a_checkpoint_is_shown_the_device_whose_generator_it_must_rewind(monkeypatch, key):
    """It always rewinds the CPU's, but looks for GPUs only among its positional arguments."""
    shown, checkpoint = [], checkpointing.checkpoint

    def noting(run, *args, **kwargs):
        shown.append(any(map(torch.is_tensor, args)) and kwargs.get("preserve_rng_state", True))
        return checkpoint(run, *args, **kwargs)

    monkeypatch.setattr(checkpointing, "checkpoint", noting)
    small.outcome(small.stepper(key, whole=2, selective=3, dropout=0.3))
    assert shown == [True] * small.BLOCKS
