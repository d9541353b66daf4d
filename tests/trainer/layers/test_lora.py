"""The trainer's LoRA and attention processors against the stock diffusers model with a stock peft LoRA."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig

from benchmarks import full_size
from benchmarks.families import shapes_of
from lorapod.config.schema import NetworkConfig
from lorapod.models import MODELS
from lorapod_trainer import flow
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.model.adapters.lora import Lora
from lorapod_trainer.transforms.quantising import quantised
from tests.support import small
from tests.trainer.transforms.test_compiling import compiled  # noqa: F401


def stock_outcome(stepper, batch, network):
    """Return the loss, and each weight's gradient by its name, from diffusers and peft alone."""
    transformer = stepper.denoiser.transformers[batch.expert]
    lora = stepper.denoiser.adapters[batch.expert]
    stock = type(transformer).from_config(transformer.config)
    stock.load_state_dict(
        {key.replace(".base_layer", ""): value for key, value in transformer.state_dict().items() if "lora_" not in key}
    )
    alpha = network.get("linear_alpha", 4)
    stock.add_adapter(LoraConfig(r=4, lora_alpha=alpha, target_modules=list(lora.layers)))
    weights = {}
    for name, layer in lora.layers.items():
        stock_layer = stock.get_submodule(name)
        weights[f"{name}.down"] = stock_layer.lora_A["default"].weight
        weights[f"{name}.up"] = stock_layer.lora_B["default"].weight
        stock_layer.lora_A["default"].weight.data.copy_(layer.down)
        stock_layer.lora_B["default"].weight.data.copy_(layer.up)
    noisy = flow.add_noise(batch.latents, batch.noise, batch.levels)
    prediction = stepper.denoiser.family.predict(stock, noisy, batch.levels, batch.conditioning, 1.0)
    loss = flow.flow_loss(prediction, batch.latents, batch.noise, batch.weights, "mse")
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return loss, {name: gradient for name, gradient in zip(weights, gradients, strict=True) if gradient is not None}


@pytest.mark.parametrize(
    "network",
    [{}, {"linear_alpha": 6}, {"network_kwargs": {"ignore_if_contains": ["blocks.1.attn.to_k", "blocks.0.", "to_v"]}}],
    ids=["plain", "alpha", "filtered"],
)
@pytest.mark.parametrize("key", small.FAMILIES)
def test_the_loss_and_every_gradient_equal_the_stock_models(key, network):
    model = MODELS[key]
    process = full_size.preset_process(model, train={"dtype": "fp32"}, network={"linear": 4, **network})
    family = full_size.family_on(model, process, torch.device("cpu"))
    config = model.stock_config | shapes_of(model).TINY_CONFIG
    stepper = full_size.stepper_for(family, process, full_size.plain_plan(small.BLOCKS), config)
    for up in stepper.denoiser.parameters()[1::2]:
        up.data.normal_(std=0.05)
    batch = small.batch(stepper, items=2)
    loss, gradients = stepper.forward_backward.run([batch])
    named = stepper.denoiser.adapters[batch.expert].named_parameters()
    by_name = {name: gradients[weight] for name, weight in named.items() if weight in gradients}
    torch.testing.assert_close((loss, by_name), stock_outcome(stepper, batch, network), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("qtype", [None, "int8"])
def test_dropout_acts_between_the_two_matrices(qtype):
    frozen = quantised(torch.nn.Linear(32, 48).requires_grad_(False), qtype)
    model = torch.nn.Sequential(torch.nn.Sequential(frozen))
    lora = Lora(
        model, Layout(blocks=("0",)), NetworkConfig(linear=4, dropout=0.5), torch.float32, torch.Generator(), str
    )
    down, up = lora.parameters()
    up.data.normal_()
    rows = torch.randn(20, 32, requires_grad=True)

    def outcome(compute):
        torch.manual_seed(0)
        output = compute(rows)
        return output, torch.autograd.grad(output.square().sum(), [rows, down, up])

    expected = outcome(lambda rows: frozen(rows) + F.dropout(rows @ down.t(), 0.5) @ up.t())
    torch.testing.assert_close(outcome(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("choices", [{"offloaded_blocks": 1}, {"selective": small.BLOCKS, "keeps_mlp_output": True}])
def test_layers_with_dropout_share_their_products_and_drop_the_same_values_under_any_plan(choices):
    joined = small.stepper("flux_dev", dropout=0.3)
    (lora,) = joined.denoiser.adapters.values()
    assert lora.layers["transformer_blocks.0.attn.to_q"].joined is not None
    torch.testing.assert_close(small.outcome(small.stepper("flux_dev", dropout=0.3, **choices)), small.outcome(joined))


def test_a_modulation_has_dropout_too():
    stepper = small.stepper("flux_dev", dropout=0.5, network={"network_kwargs": {"only_if_contains": ["norm"]}})
    batch = small.batch(stepper)
    assert stepper.loss(batch) != stepper.loss(batch)
    with stepper.denoiser.without_dropout():
        assert stepper.loss(batch) == stepper.loss(batch)


@pytest.mark.long
def test_a_compiled_block_drops_the_same_values_in_both_passes(compiled):  # noqa: F811
    seen = []
    stepper = small.stepper("wan21_1b", dropout=0.3, compile=True, selective=5, keeps_mlp_output=True, events=seen)
    eager = small.stepper("wan21_1b", dropout=0.3)
    for size in [(96, 64), (128, 160)]:
        torch.testing.assert_close(small.outcome(stepper, size=size), small.outcome(eager, size=size))
    assert (small.warnings_in(seen), len(compiled)) == ([], 1)
