"""The trainer's own step on the real architectures, on the meta device."""

import pytest
import torch

from benchmarks import full_size
from benchmarks.previews import preview_share
from benchmarks.tracing import Trace
from lorapod.models import MODELS
from lorapod.planning.workload import bucket_of
from tests.support.families import reference_for


@pytest.mark.long_but("wan21_1b")
@pytest.mark.parametrize("key", MODELS)
def test_a_step_runs_and_the_counts_are_the_real_models(key):
    model = MODELS[key]
    reference = reference_for(model)
    process = full_size.preset_process(model, datasets={"control_path": ["before"] * model.max_controls})
    architecture = model.spec.architecture(model.stock_config)
    plan = full_size.plain_plan(len(architecture.blocks))
    stepper = full_size.stepper_for(full_size.family_on(model, process), process, plan, model.stock_config)
    denoiser = stepper.denoiser
    size, frames = ((832, 480), 81) if model.kind == "video" else ((1024, 1024), 1)
    for expert in model.experts:
        lora = denoiser.adapters[expert]
        frozen = sum(p.numel() for p in denoiser.transformers[expert].parameters() if not p.requires_grad)
        assert (frozen, len(lora.layers), sum(map(torch.numel, lora.parameters()))) == reference.counts[key]
        assert not any(parameter in stepper.optimizer.state for parameter in lora.parameters())

        layers = {f"{name}.{layer.name}": layer.size for name, block in architecture.blocks for layer in block.layers}
        assert layers == {name: layer.base_layer.weight.numel() for name, layer in lora.layers.items()}

        bucket = bucket_of(model, process, size, frames, [size] * model.max_controls, "a cat")
        with Trace().counting() as counts:
            loss = stepper.step([full_size.random_batch(stepper, expert, bucket)])
        if key == "flux_dev":
            assert 160e12 < counts.flops < 170e12
        assert (loss.shape, loss.dtype) == ((), torch.float32)
        idle = [name for name, layer in lora.layers.items() if layer.up not in stepper.optimizer.state]
        assert idle == list(reference.idle_layers)


@pytest.mark.parametrize("key", MODELS)
def test_previews_are_at_most_a_tenth_of_a_default_jobs_arithmetic(key):
    assert 0.01 < preview_share(MODELS[key]) <= 0.10
