import pytest
import torch

from lorapod.lorafile import verified_lora
from lorapod.models import MODELS

pytestmark = pytest.mark.gpu
ON_CARD = {"device": "cuda:0", "train": {"dtype": "bf16"}}


@pytest.mark.parametrize("key", MODELS)
def test_each_model_trains_and_previews(run, key):
    done = run(key, sample_prompts=None, **ON_CARD)
    assert (done.warnings, len(done.outputs.samples())) == ([], 4)
    for expert in MODELS[key].experts:
        verified_lora(done.outputs.lora(expert))


@pytest.mark.parametrize("key", MODELS)
def test_a_step_never_makes_the_host_wait(load, key):
    ours = load(key, steps=40, **ON_CARD)
    batches = list(ours.batches.stream())
    assert batches[0].latents.is_pinned()
    for batch in batches[:20]:  # fills the optimiser's state and the rotary caches
        ours.stepper.step([batch])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches[20:]:
            ours.stepper.step([batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
