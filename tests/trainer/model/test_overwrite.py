"""Overwritten weights, against a transformer that was loaded with them."""

import pytest
import safetensors.torch
import torch

from benchmarks import full_size
from lorapod.models import MODELS
from lorapod.planning.workload import Bucket
from lorapod.weights.resolve import ADAPTER
from lorapod_trainer.model import synthetic
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.model.load import load_transformers
from lorapod_trainer.model.overwrite import overwrite_frozen
from lorapod_trainer.runtime.weight_files import Shards
from tests.support.families.krea2 import save_transformer
from tests.support.tiny_flux import WIDTH

MODEL = MODELS["krea2"]
BLOCKS = 4
PLANS = {
    "joined": {},
    "int8": {"qtype": "int8"},
    "offloaded": {"offloaded_blocks": 3},
    "uint4-offloaded": {"qtype": "uint4", "offloaded_blocks": 4},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_transformer(tmp_path_factory.mktemp("weights"), seed, BLOCKS) for seed in (1, 2)]


def denoiser_on(folder, choices, adapter=None):
    process = full_size.preset_process(MODEL, network={"linear": 4})
    family = full_size.family_on(MODEL, process, torch.device("cpu"))
    family.paths = {"transformer": folder} | ({ADAPTER: adapter} if adapter else {})
    plan = full_size.plain_plan(BLOCKS, **choices)
    return Denoiser(family, load_transformers(family, MODEL.experts, plan), process, 0, plan)


def prediction(denoiser):
    torch.manual_seed(0)
    (expert,) = MODEL.experts
    batch = synthetic.random_batch(denoiser, expert, Bucket(latent=MODEL.spec.latent, size=(48, 32), text_tokens=5))
    with torch.no_grad():
        return denoiser.predict(expert, batch.noise, batch.levels, batch.conditioning, guidance=1, strength=1)


def overwrite(denoiser, folder):
    (transformer,) = denoiser.transformers.values()
    addresses = [parameter.data_ptr() for parameter in transformer.parameters()]
    assert overwrite_frozen(denoiser.family, transformer, Shards(folder), lambda: False)
    assert [parameter.data_ptr() for parameter in transformer.parameters()] == addresses  # as CUDA graphs need


@pytest.mark.parametrize("name", PLANS)
def test_the_other_weights_and_then_the_first_give_the_bits_of_a_fresh_load(folders, name):
    first, other = folders
    denoiser = denoiser_on(first, PLANS[name])
    before = prediction(denoiser)

    overwrite(denoiser, other)
    assert torch.equal(prediction(denoiser), prediction(denoiser_on(other, PLANS[name])))
    assert not torch.allclose(prediction(denoiser), before, atol=0.1)

    overwrite(denoiser, first)
    assert torch.equal(prediction(denoiser), before)


def test_a_training_adapter_is_merged_again(folders, tmp_path):
    first, other = folders
    stem = "transformer.transformer_blocks.0.attn.to_gate"
    adapter = tmp_path / "adapter.safetensors"
    matrices = {f"{stem}.lora_A.weight": torch.randn(2, WIDTH), f"{stem}.lora_B.weight": torch.randn(WIDTH, 2)}
    safetensors.torch.save_file(matrices, adapter)
    denoiser = denoiser_on(first, {}, adapter)
    before = prediction(denoiser)

    overwrite(denoiser, other)
    overwrite(denoiser, first)

    assert torch.equal(prediction(denoiser), before)
    assert not torch.equal(prediction(denoiser_on(first, {})), before)


def check_sharded(rank, folders, rendezvous):
    torch.distributed.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=2)
    first, other = folders
    denoiser = denoiser_on(first, {"sharded": True, "processes": 2})
    before = prediction(denoiser)
    (transformer,) = denoiser.transformers.values()
    transformer.transformer_blocks[1].unshard()  # as after a pass that failed

    overwrite_frozen(denoiser.family, transformer, Shards(other), lambda: False)
    assert torch.equal(prediction(denoiser), prediction(denoiser_on(other, {"offloaded_blocks": 1})))
    overwrite_frozen(denoiser.family, transformer, Shards(first), lambda: False)
    assert torch.equal(prediction(denoiser), before)


@pytest.mark.long
def test_each_process_overwrites_its_own_shards(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_sharded, (folders, tmp_path / "rendezvous"), nprocs=2)
