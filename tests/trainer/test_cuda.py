import itertools
import subprocess
import sys
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.peer import await_idle
from lorapod.jobfile.support import CHOICES
from lorapod.lorafile import verified_lora
from lorapod.models import MODELS
from lorapod.process.standby import FLAG
from lorapod_trainer.passes import Passes
from tests.support import ROOT

pytestmark = pytest.mark.gpu
ON_CARD = {"device": "cuda:0", "train": {"dtype": "bf16"}}


def _ups(path):
    return torch.cat([tensor.flatten() for key, tensor in sorted(load_file(path).items()) if "lora_B" in key])


@pytest.mark.parametrize("key", MODELS)
def test_each_model_trains_and_previews(run, key):
    done = run(key, sample_prompts=None, **ON_CARD)
    assert (done.warnings, len(done.outputs.samples())) == ([], 4)
    for expert in MODELS[key].experts:
        verified_lora(done.outputs.lora(expert))


@pytest.mark.parametrize("optimizer", CHOICES["train.optimizer"])
def test_a_resumed_run_follows_an_unbroken_one(run, optimizer):
    """Not to the bit, as some CUDA kernels add in any order."""
    options = ON_CARD | {"name": "n", "lora_rank": 64, "network": {"dropout": 0.1}, "save": {"dtype": "fp32"}}
    options["train"] = options["train"] | {"optimizer": optimizer, "dtype": "fp32"}
    run(steps=3, **options)
    loras = [run(steps=6, output_path=folder, **options).outputs.saves()[None][0] for folder in (None, "unbroken")]
    ups = [_ups(path) for path in loras]
    assert (ups[0] - ups[1]).norm() < 0.01 * ups[1].norm()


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


def test_a_trainer_on_standby_holds_no_context():
    """It would exit if it found one."""
    command = [sys.executable, ROOT / "ai-toolkit" / "run.py", FLAG]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as trainer:
        await_idle(psutil.Process())
        assert trainer.poll() is None


def test_running_out_in_a_backward_pass_frees_the_model_and_steps_the_plan_down(run, monkeypatch):
    real, calls, first_model = Passes.loss, itertools.count(), []

    def greedy(passes, batch):
        loss, weight = real(passes, batch), passes.denoiser.parameters()[-1]
        if not loss.requires_grad:  # a probe
            return loss
        if (call := next(calls)) == 2:
            first_model.append(weakref.ref(weight))
            weight.register_hook(lambda _: torch.empty(2**40, dtype=torch.uint8, device="cuda"))
        assert call <= 2 or first_model[0]() is None
        return loss

    monkeypatch.setattr(Passes, "loss", greedy)
    done = run("flux_dev", steps=4, resolution=512, **ON_CARD)
    assert "Memory ran out while training" in done.warnings[0]
    verified_lora(done.outputs.lora(MODELS["flux_dev"].experts[0]))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two cards")
@pytest.mark.parametrize("shard", [False, True])
def test_two_cards_learn_what_one_does(run, shard):
    options = {"device": "cuda", "steps": 4, "batch_size": 2, "save": {"dtype": "fp32"}, "train": {"dtype": "fp32"}}
    one = run("flux_dev", name="one", num_processes=1, **options)
    two = run("flux_dev", name="two", num_processes=2, model={"shard": shard}, **options)
    ups = [_ups(done.outputs.saves()[None][0]) for done in (one, two)]
    assert (ups[0] - ups[1]).norm() < 0.01 * ups[0].norm()
