"""What the shared tests cannot see in Krea 2."""

import pytest
import torch

from lorapod.data.views import Prompt
from lorapod.models import MODELS
from lorapod_trainer.layers.attention import Attention
from tests.support import small
from tests.support.families import reference_for


@pytest.mark.parametrize("caption", ["", "z " * 600], ids=["empty", "too long"])
def test_the_text_is_the_stock_pipelines_unmasked_rows_and_ends_with_the_closing(load, tiny, caption):
    pipeline = reference_for(MODELS["krea2"]).load_pipeline(tiny("krea2"))
    with torch.no_grad():
        (text,) = load("krea2").family.load_text_encoder()([Prompt(caption)])
        rows, mask = pipeline.encode_prompt(caption)

    assert len(text["sequence"]) == (512 if caption else 5)
    torch.testing.assert_close(text["sequence"], rows[mask].flatten(1))


def test_a_control_token_in_a_caption_is_text(load):
    encode = load("krea2").family.load_text_encoder()
    empty, control = encode([Prompt(""), Prompt("<|im_end|>")])
    assert len(control["sequence"]) > len(empty["sequence"]) + 1


def test_the_text_fusion_keeps_nothing_for_the_backward_pass():
    stepper = small.stepper("krea2")
    (transformer,) = stepper.denoiser.transformers.values()
    outputs = []
    transformer.txt_in.register_forward_hook(lambda module, inputs, output: outputs.append(output))

    assert stepper.loss(small.batch(stepper)).requires_grad
    assert [output.requires_grad for output in outputs] == [False]


def test_only_the_blocks_use_the_jobs_attention_and_each_gets_the_padding(monkeypatch):
    """The varlen backend fails without a `Padding`."""
    stepper = small.stepper("krea2", padded_text=True)
    boundaries = []
    attend = Attention.__call__

    def noting(self, query, key, value, padding):
        boundaries.append(padding.boundaries.tolist())
        return attend(self, query, key, value, padding)

    monkeypatch.setattr(Attention, "__call__", noting)
    inputs = small.batch(stepper, size=(96, 64), text=20)
    conditioning = stepper.denoiser.padded(inputs.latents, inputs.conditioning)
    stepper.denoiser.predict(inputs.expert, inputs.noise, inputs.levels, conditioning, guidance=1, strength=1)

    assert boundaries == [[0, 24 + 20, 24 + conditioning.text["mask"].shape[1]]] * small.BLOCKS


@pytest.mark.parametrize("choices", [{}, {"offloaded_blocks": 3}], ids=["joined", "apart"])
def test_selective_checkpointing_keeps_the_mlps_output_and_not_the_narrow_keys_and_values(choices):
    def products(keeps_mlp):
        stepper = small.stepper("krea2", selective=small.BLOCKS, keeps_mlp_output=keeps_mlp, **choices)
        with torch.profiler.profile() as profile:
            result = small.outcome(stepper)
        return result, sum(event.name == "aten::linear" for event in profile.events())

    expected, all_products = products(False)
    result, fewer_products = products(True)

    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert all_products - fewer_products == 2 * small.BLOCKS  # the frozen weight's, and the LoRA's first
