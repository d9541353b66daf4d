"""Small transformers of five blocks with random weights and no files, put together under a inputs plan."""

import pytest
import torch

from benchmarks import full_size
from benchmarks.families import shapes_of
from lorapod.formats.events import Warned
from lorapod.models import MODELS
from lorapod.planning.workload import Bucket
from lorapod_trainer.runtime.reporter import Reporter

# One model of each family. `make test` runs the first three.
FAMILIES = [
    "flux_dev",
    "wan22_14b",
    "qwen_image_edit_2509",
    *(
        pytest.param(key, marks=pytest.mark.long)
        for key in ("zimage", "krea2", "flux2_klein_4b", "flux3_klein", "qwen_image_21")
    ),
]
BLOCKS = 5


def stepper(key, *, device="cpu", dtype="fp32", dropout=0, network=None, events=None, **choices):
    """Build a stepper whose LoRA has random `up` matrices. With zeros, half of the gradients would be zero."""
    model = MODELS[key]
    datasets = {"control_path": ["before"] if model.controls else []}  # as `batch` has one
    network = {"linear": 4, "dropout": dropout, **(network or {})}
    process = full_size.preset_process(model, datasets=datasets, train={"dtype": dtype}, network=network)
    family = full_size.family_on(model, process, torch.device(device))
    config = model.stock_config | shapes_of(model).TINY_CONFIG
    reporter = Reporter(([] if events is None else events).append)
    built = full_size.stepper_for(family, process, full_size.plain_plan(BLOCKS, **choices), config, reporter)
    for transformer in built.denoiser.transformers.values():
        for module in transformer.modules():
            if type(module).__name__ == "Krea2RMSNorm":  # It adds 1 to its weight, which is already near 1.
                module.weight.data.sub_(1)
    torch.manual_seed(0)
    for name, weight in built.denoiser.named_parameters().items():
        if name.endswith((".up", ".lokr_w2", ".lokr_w2_b")):
            weight.data.normal_(std=0.02)
    return built


def batch(stepper, *, expert=0, size=(96, 64), text=20, items=1, seed=0):
    model = stepper.denoiser.family.model
    torch.manual_seed(seed)
    controls = ((64, 64),) if model.controls else ()
    bucket = Bucket(latent=model.spec.latent, size=size, text_tokens=text, controls=controls)
    return full_size.random_batch(stepper, model.experts[expert % len(model.experts)], bucket, items)


def outcome(stepper, **options):
    """Return the loss, and all gradients as one vector. A weight that gets no gradient counts as zero."""
    inputs = batch(stepper, **options)
    loss, gradients = stepper.forward_backward.run([inputs])
    weights = stepper.denoiser.adapters[inputs.expert].parameters()
    return loss, torch.cat([gradients.get(weight, torch.zeros_like(weight)).flatten() for weight in weights])


def blocks(stepper):
    denoiser = stepper.denoiser
    return [block for transformer in denoiser.transformers.values() for block in denoiser.family.blocks_of(transformer)]


def kept_for_backward(stepper, **options):
    """Return the tensors that a forward pass keeps for its backward pass."""
    kept = []

    def keep(tensor):
        kept.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        stepper.loss(batch(stepper, **options))
    return kept


def warnings_in(events):
    return [event.message for event in events if isinstance(event, Warned)]


def cosine(first, second):
    return torch.cosine_similarity(first, second, dim=0).item()
