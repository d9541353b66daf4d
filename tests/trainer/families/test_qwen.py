"""Qwen-Image-Edit-2511, whose transformer has a forward pass of lorapod's own."""

import pytest
import torch

from tests.support import small, stock

KEY = "qwen_image_edit_2511"


@pytest.mark.parametrize("items", [1, 2])
def test_the_prediction_with_a_lora_equals_that_of_diffusers_with_merged_weights(items):
    """With one item, a modulation of two rows would be broadcast without an error."""
    stepper = small.stepper(KEY)
    batch = small.batch(stepper, items=items)
    transformer = stepper.denoiser.transformers[batch.expert]
    weights = {
        name.replace(".base_layer", ""): tensor.clone()
        for name, tensor in transformer.state_dict().items()
        if "lora_" not in name
    }
    for name, layer in stepper.denoiser.adapters[batch.expert].layers.items():
        weights[f"{name}.weight"] += (layer.up @ layer.down).detach()
    _, given = stock.first_call(stepper.denoiser.transformers, lambda: stepper.loss(batch))

    def stock_output(**changes):
        model = type(transformer).from_config({**transformer.config, "_use_default_values": [], **changes})
        model.load_state_dict(weights)
        return model(**given)[0]

    with torch.no_grad():
        output = transformer(**given)[0]
        torch.testing.assert_close(output, stock_output(), atol=1e-4, rtol=0)
        assert (output - stock_output(zero_cond_t=False)).abs().max() > 0.01
