"""The trainer's LoRA and attention processors against the stock diffusers model with a stock peft LoRA."""

import pytest
import torch
from peft import LoraConfig

from benchmarks import full_size
from benchmarks.families import shapes_of
from lorapod.models import MODELS
from lorapod_trainer import flow
from tests.support import small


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
