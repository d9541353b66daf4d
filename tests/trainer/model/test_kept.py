"""The untrained layers of a starting file, under the techniques of a plan."""

import dataclasses

import pytest
import torch

from tests.support import small
from tests.trainer.transforms.test_compiling import compiled  # noqa: F401 (a fixture)
from tests.trainer.transforms.test_graphs import _Tape, record_with

NETWORKS = {"lora": {}, "lokr": {"type": "lokr", "lokr_factor": 4}}


def stepper_with_kept_layers(kind, **choices):
    """Keep one layer outside the blocks, and one in the second block only."""
    network = NETWORKS[kind] | {"network_kwargs": {"ignore_if_contains": ["to_k"]}}
    stepper = small.stepper("qwen_image", network=network, **choices)
    ((expert, adapter),) = stepper.denoiser.adapters.items()
    layers = {}
    for name in ("img_in", "transformer_blocks.1.attn.to_k"):
        layer = stepper.denoiser.transformers[expert].get_submodule(name)
        height, width = layer.out_features, layer.in_features
        shapes = {"down": (3, width), "up": (height, 3)}
        if kind == "lokr":
            shapes = {"lokr_w1": (2, 2), "lokr_w2": (height // 2, width // 2)}
        layers[name] = {role: torch.randn(shape) / 4 for role, shape in shapes.items()}
    adapter.start_from(layers, stepper.denoiser.family.model.spec.lora_names)
    return stepper


@pytest.mark.long
@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("kind", NETWORKS)
def test_compiling_offloading_and_checkpointing_change_nothing(kind):
    seen = []
    tuned = stepper_with_kept_layers(kind, compile=True, offloaded_blocks=4, whole=3, events=seen)
    torch.testing.assert_close(small.outcome(tuned), small.outcome(stepper_with_kept_layers(kind)))
    assert small.warnings_in(seen) == []


@pytest.mark.long
def test_graphs_of_different_strengths_do_not_disturb_each_other(monkeypatch):
    tapes = record_with(monkeypatch, _Tape)
    replayed = stepper_with_kept_layers("lora", cuda_graph=True)
    eager = stepper_with_kept_layers("lora")
    batches = [dataclasses.replace(small.batch(eager), strength=strength) for strength in (1.0, 0.5)]
    replayed.forward_backward.expect(lambda: batches, None)
    for batch in batches * 2:
        torch.testing.assert_close(*(one.forward_backward.run([batch])[0] for one in (replayed, eager)))
    assert sum(tape.replays for tape in tapes) >= 4
