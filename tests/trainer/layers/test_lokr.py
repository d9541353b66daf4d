"""The trainer's LoKr against the stock diffusers model with changed weights, and under each technique of a plan."""

import itertools
from dataclasses import replace

import pytest
import torch
from peft.tuners.lokr.layer import factorization
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.families import shapes_of
from lorapod.config.lokr import group_count
from lorapod.config.schema import NetworkConfig
from lorapod.planning.adapter_costs import trained_parameters
from lorapod_trainer import flow
from lorapod_trainer.layers.linear import FrozenLinear
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.model.adapters.lokr import Lokr
from tests.support import small
from tests.trainer.transforms.test_compiling import compiled  # noqa: F401
from tests.trainer.transforms.test_graphs import _Tape, record_with, trained

FULL = {"type": "lokr"}
# Only the MLPs' layers are wide enough for this rank, so the job has layers of both forms.
MIXED = {"type": "lokr", "lokr_full_rank": False, "lokr_factor": 8, "linear": 4, "linear_alpha": 6}


def stock_outcome(stepper, batch):
    """Return the loss and the gradients of a stock model, to whose weights the Kronecker products are added."""
    transformer = stepper.denoiser.transformers[batch.expert]
    lokr = stepper.denoiser.adapters[batch.expert]
    weights = {key.replace(".base_layer", ""): value for key, value in transformer.state_dict().items()}
    stock = type(transformer).from_config(transformer.config)
    stock.load_state_dict(weights)
    for name, layer in lokr.layers.items():
        w1, *w2 = layer.matrices.values()
        change = torch.kron(w1, w2[0] if len(w2) == 1 else w2[0] @ w2[1] * 6 / 4)
        stock_layer = stock.get_submodule(name)
        del stock_layer.weight
        stock_layer.weight = weights[f"{name}.weight"] + batch.strength * change
    noisy = flow.add_noise(batch.latents, batch.noise, batch.levels)
    prediction = stepper.denoiser.family.predict(stock, noisy, batch.levels, batch.conditioning, 1.0)
    loss = flow.flow_loss(prediction, batch.latents, batch.noise, batch.weights, "mse")
    return loss, list(torch.autograd.grad(loss, lokr.parameters(), allow_unused=True))


@pytest.mark.parametrize(("network", "strength"), [(FULL, 1), (MIXED, 0.5)], ids=["full", "mixed"])
@pytest.mark.parametrize("key", small.FAMILIES)
def test_the_loss_and_every_gradient_equal_those_of_the_changed_weights(key, network, strength):
    stepper = small.stepper(key, network=network)
    batch = replace(small.batch(stepper, items=2), strength=strength)
    lokr = stepper.denoiser.adapters[batch.expert]
    loss, gradients = stepper.forward_backward.run([batch])

    outcome = loss, [gradients.get(weight) for weight in lokr.parameters()]
    torch.testing.assert_close(outcome, stock_outcome(stepper, batch), rtol=1e-4, atol=1e-6)
    forms = {len(layer.matrices) for layer in lokr.layers.values()}
    assert max(forms) == (2 if network is FULL else 3)
    assert 2 in forms or key in ("zimage", "krea2")  # their narrowest layers are wide enough for the rank
    model = stepper.denoiser.family.model
    architecture = model.spec.architecture(model.stock_config | shapes_of(model).TINY_CONFIG)
    assert trained_parameters(NetworkConfig(**network), architecture) == sum(map(torch.numel, lokr.parameters()))


def test_the_groups_are_those_that_pefts_loader_derives():
    for features, factor in itertools.product([*range(1, 130), 1536, 3840, 8960, 13824], [-1, *range(1, 70)]):
        assert group_count(features, factor) == factorization(features, factor)[0], (features, factor)


class _Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.largest = max([self.largest, *sizes])
        return result


def test_a_new_lokr_changes_nothing_builds_no_weight_and_keeps_only_its_input():
    frozen = FrozenLinear(torch.nn.Linear(256, 256).requires_grad_(False))
    model = torch.nn.Sequential(torch.nn.Sequential(frozen))
    lokr = Lokr(model, Layout(blocks=("0",)), NetworkConfig(**FULL), torch.float32, torch.Generator(), str)
    rows = torch.randn(10, 256, requires_grad=True)
    kept = []

    def keep(tensor):
        kept.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), _Sizes() as sizes:
        output = model(rows)
        output.square().sum().backward()

    assert torch.equal(output, frozen(rows))
    assert lokr.parameters()[1].grad.any()
    assert sizes.largest == rows.numel()
    assert {tensor.data_ptr() for tensor in kept if len(tensor) == len(rows)} == {rows.data_ptr(), output.data_ptr()}


@pytest.mark.long_but("flux_dev")
@pytest.mark.parametrize("key", small.FAMILIES)
def test_checkpointing_and_offloading_give_the_same_bits(key):
    expected = small.outcome(small.stepper(key, network=MIXED))
    result = small.outcome(small.stepper(key, network=MIXED, whole=2, selective=2, offloaded_blocks=4))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.long_but("int8-True")
@pytest.mark.parametrize(("qtype", "true_product"), [("int8", True), ("qfloat8", True), ("uint4", False)])
def test_a_quantised_model_gives_nearly_the_same_gradients(qtype, true_product):
    _, expected = small.outcome(small.stepper("wan21_1b", network=MIXED))
    _, result = small.outcome(small.stepper("wan21_1b", network=MIXED, qtype=qtype, quantized_matmul=true_product))
    assert small.cosine(result, expected) > 0.9
    assert not torch.equal(result, expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("key", "choices", "kinds"),
    [("flux_dev", {"whole": 3}, 2), ("wan22_14b", {"selective": 5, "qtype": "int8", "quantized_matmul": True}, 1)],
    ids=["flux", "wan"],
)
def test_one_compiled_graph_for_each_kind_of_block_serves_every_bucket_and_strength(compiled, key, choices, kinds):  # noqa: F811
    seen = []
    stepper = small.stepper(key, network=MIXED, compile=True, events=seen, **choices)
    eager = small.stepper(key, network=MIXED, **choices)
    for expert, shape in enumerate([{"text": 24}, {"size": (128, 160), "text": 19}, {"size": (96, 48), "text": 64}]):
        torch.testing.assert_close(*(small.outcome(one, expert=expert, **shape) for one in (stepper, eager)))
    stepper.forward_backward.run([replace(small.batch(stepper), strength=0.5)])
    assert (small.warnings_in(seen), len(compiled)) == ([], kinds)


@pytest.mark.long
def test_replayed_graphs_train_as_eager_passes_do(monkeypatch):
    tapes = record_with(monkeypatch, _Tape)
    result = trained(small.stepper("flux_dev", network=MIXED, cuda_graph=True))
    torch.testing.assert_close(result, trained(small.stepper("flux_dev", network=MIXED)), rtol=0, atol=0)
    assert tapes and all(tape.replays > 1 for tape in tapes)
