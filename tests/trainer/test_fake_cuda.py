"""What a GPU would refuse, as far as tensors without data can tell: mixed devices, and the 8-bit kernels' layouts.

Fake tensors can be on a GPU that is not there, but autograd's engine asks the driver. So backward passes are taken
on the meta device.
"""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import full_size
from lorapod.config.samples import previews_of
from lorapod.models import MODELS
from lorapod_trainer.families import family_of
from lorapod_trainer.inference.sample import denoise
from tests.support import small

pytestmark = pytest.mark.long
GPU = torch.device("cuda:0")
CASES = [
    ("flux_dev", {"qtype": "qfloat8", "quantized_matmul": True}),
    ("flux_dev", {"qtype": "nf4"}),
    ("wan22_14b", {"qtype": "int8", "quantized_matmul": True}),
    ("qwen_image_edit_2509", {"qtype": "uint3"}),
]


def on_host(batch):
    return batch.map(lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))


def _read_on_calling_thread(weights, name, like):
    """Make a weight only when it is moved to its device. The threads that read weights cannot make fake tensors."""
    return SimpleNamespace(to=lambda device: torch.empty(like.shape, dtype=like.dtype, device=device))


def _apply_by_replacing(root, change, recurse=True):
    """`Module.to` swaps a weight's content, which a fake one does not allow."""
    for module in root.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            module._parameters[name] = torch.nn.Parameter(change(weight), weight.requires_grad)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module._buffers[name] = change(buffer)
    return root


@pytest.mark.parametrize(("key", "choices"), CASES, ids=str)
def test_a_loss_and_a_preview_stay_on_the_gpu(monkeypatch, tmp_path, key, choices):
    monkeypatch.setattr(torch.cuda, "Stream", torch.cpu.Stream)
    monkeypatch.setattr(torch.nn.Module, "_apply", _apply_by_replacing)
    monkeypatch.setattr(full_size.RandomWeights, "read", _read_on_calling_thread)
    model = MODELS[key]
    (tmp_path / "config.json").write_text(json.dumps(model.stock_config))
    family_of(model)  # no import is to make fake tensors
    sample = {"samples": [{"prompt": "a cat"}], "width": 64, "height": 64, "sample_steps": 2}
    (preview,) = previews_of(model, full_size.preset_process(model, sample=sample))
    if model.kind == "video":  # UniPC needs real values, so the stub GPU's tests run it
        preview = dataclasses.replace(preview, shift=3)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        stepper = small.stepper(key, device=GPU, dtype="bf16", **choices)
        family, batch = stepper.denoiser.family, small.batch(stepper, items=2)
        family.paths = {"transformer": tmp_path}
        loss = stepper.loss(on_host(batch))
        given, vae = batch.conditioning.map(lambda tensor: tensor[:1]), full_size.random_vae(family)
        *_, latents = denoise(stepper.denoiser, preview, given, given)
        again = family.encode_pixels(vae, family.decode_latents(vae, latents))
    transformers = stepper.denoiser.transformers.values()
    held = [tensor for module in transformers for tensor in (*module.parameters(), *module.buffers())]
    assert {tensor.device for tensor in (loss, again, *held)} == {GPU}
    assert (loss.dtype, again.dtype, again.shape) == (torch.float32, torch.float32, latents.shape)


class _Mixing(TorchDispatchMode):
    """Notes the operations that a GPU would refuse, and that the meta device may let pass."""

    def __init__(self):
        super().__init__()
        self.names, self.mixed = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(name := func.overloadpacket.__name__)
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        if len(devices) > 1 and name != "copy_":
            self.mixed.add(name)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("key", "choices"), CASES, ids=str)
def test_a_step_from_a_batch_on_the_host_mixes_no_devices(key, choices):
    stepper = small.stepper(key, device="meta", dtype="bf16", dropout=0.1, whole=2, selective=2, **choices)
    batch = on_host(small.batch(stepper, items=2))
    with _Mixing() as seen:
        loss = stepper.step([dataclasses.replace(batch, preserved=batch), batch])
    assert (loss.is_meta, seen.mixed) == (True, set())
    assert bool({"_scaled_mm", "_int_mm"} & seen.names) == ("quantized_matmul" in choices)
