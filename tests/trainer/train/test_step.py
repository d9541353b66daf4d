import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import step as benchmark
from lorapod.config.schema import TrainConfig
from lorapod.config.supported_keys import CHOICES
from lorapod.core.errors import JobError
from lorapod.models import MODELS
from lorapod_trainer.train.optimizers import check_options, make_optimizer, make_schedule


def weights(parts):
    return torch.cat([parameter.detach().flatten() for parameter in parts.denoiser.parameters()])


def gradients_at_updates(parts):
    seen = []

    def record(*_):
        seen.append(torch.cat([p.grad.flatten() for p in parts.denoiser.parameters() if p.grad is not None]))

    parts.stepper.optimizer.register_step_pre_hook(record)
    return seen


@pytest.mark.long_but("adamw")
@pytest.mark.parametrize("optimizer", CHOICES["train.optimizer"])
def test_each_optimiser_lowers_the_loss(load, optimizer):
    parts = load(lora_rank=64, learning_rate=2e-3, train={"optimizer": optimizer})  # 8-bit state needs 4096 values
    batch = parts.batches.at(0)
    losses = [parts.stepper.step([batch]).item() for _ in range(30 if optimizer == "prodigy" else 8)]
    assert losses[-1] < 0.9 * losses[0]
    state = [value for state in parts.stepper.optimizer.state.values() for value in state.values()]
    assert any(getattr(value, "dtype", None) == torch.uint8 for value in state) == ("8bit" in optimizer)


def test_the_default_optimiser_is_fused_adamw_with_the_formats_epsilon(load):
    optimizer = load("wan21_1b").stepper.optimizer
    assert type(optimizer) is torch.optim.AdamW
    assert {"fused": True, "eps": 1e-6, "lr": 1e-4, "weight_decay": 1e-4}.items() <= optimizer.defaults.items()


@pytest.mark.parametrize(
    ("name", "params", "factors"),
    [
        ("constant", {}, [1, 1, 1, 1]),
        ("constant_with_warmup", {"num_warmup_steps": "2"}, [0.5, 1, 1, 1]),
        ("linear", {}, [1, 0.75, 0.5, 0.25]),
        ("linear", {"start_factor": 0.2, "end_factor": 1}, [0.2, 0.4, 0.6, 0.8]),
        ("cosine", {}, [(1 + math.cos(math.pi * n / 4)) / 2 for n in range(4)]),
        ("cosine", {"T_max": 2}, [1, 0.5, 0, 0.5]),
        ("cosine_with_restarts", {"T_0": 2}, [1, 0.5, 1, 0.5]),
        ("step", {"step_size": 2, "gamma": "1e-1"}, [1, 1, 0.1, 0.1]),
    ],
    ids=["constant", "warmup", "linear", "linear_rising", "cosine", "own_t_max", "restarts", "step"],
)
def test_schedules(name, params, factors):
    train = TrainConfig(steps=4, lr=1, lr_scheduler=name, lr_scheduler_params=params)
    optimizer = make_optimizer([torch.nn.Parameter(torch.ones(1))], train)
    schedule, rates = make_schedule(optimizer, train), []
    for _ in range(4):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx(factors)


@pytest.mark.parametrize(
    ("train", "named"),
    [
        ({"optimizer_params": {"weight_dekay": 0}}, "optimizer_params.*weight_dekay"),
        ({"optimizer_params": {"betas": [2, 3]}}, "optimizer_params.*beta"),
        ({"lr_scheduler": "step"}, "lr_scheduler_params.*step_size"),
    ],
    ids=["misspelt", "out_of_range", "missing"],
)
def test_wrong_options_are_named(train, named):
    with pytest.raises(JobError, match=named):
        check_options(TrainConfig(**train))


def test_accumulated_gradients_are_summed_in_both_forms(load):
    single, summed, older = (
        load(train={"max_grad_norm": 0, "lr_scheduler": "linear", **train})
        for train in ({}, {"gradient_accumulation": 2}, {"gradient_accumulation_steps": 2})
    )
    seen = [gradients_at_updates(parts) for parts in (single, summed, older)]
    batch = single.batches.at(0)
    single.stepper.step([batch])
    summed.stepper.step([batch, batch])
    older.stepper.step([batch])
    assert seen[2] == []
    older.stepper.step([batch])
    torch.testing.assert_close(seen[1], [2 * seen[0][0]])
    torch.testing.assert_close(seen[2], seen[1])
    assert older.stepper.optimizer.param_groups[0]["lr"] == pytest.approx(0.5e-4)


def test_a_max_grad_norm_of_zero_leaves_the_gradients_as_they_are(load):
    parts = load(train={"max_grad_norm": 0})
    seen = gradients_at_updates(parts)
    batch = parts.batches.at(0)
    _, gradients = parts.stepper.forward_backward.run([batch])
    parts.stepper.step([batch])
    assert seen[0].any()
    torch.testing.assert_close(seen[0], torch.cat([gradient.flatten() for gradient in gradients.values()]))


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_gradients_are_clipped(load, optimizer):
    parts = load(train={"max_grad_norm": 0.001, "optimizer": optimizer})
    seen = gradients_at_updates(parts)
    parts.stepper.step([parts.batches.at(0)])
    assert seen[0].norm().item() == pytest.approx(0.001, rel=1e-3)


def test_the_ema_is_released_and_training_keeps_the_raw_weights(load):
    parts = load(learning_rate=0.01, train={"ema_config": {"ema_decay": 0.9}})
    expected = weights(parts)
    for index in range(3):
        parts.stepper.step([parts.batches.at(index)])
        raw = weights(parts)
        expected = 0.9 * expected + 0.1 * raw
        with parts.stepper.released_weights():
            torch.testing.assert_close(weights(parts), expected)
        assert torch.equal(weights(parts), raw)


def test_experts_take_turns_and_the_idle_one_does_not_move(load):
    parts = load("wan22_14b", steps=8, train={"switch_boundary_every": 2})
    for index, name in enumerate((["high_noise"] * 2 + ["low_noise"] * 2) * 2):
        batch = parts.batches.at(index)
        assert (batch.expert.name, batch.levels.item() > 0.875) == (name, name == "high_noise")
        before = {e: [p.clone() for p in lora.parameters()] for e, lora in parts.denoiser.adapters.items()}
        parts.stepper.step([batch])
        moved = [
            e.name
            for e, lora in parts.denoiser.adapters.items()
            if not all(map(torch.equal, before[e], lora.parameters()))
        ]
        assert moved == [name]


@pytest.mark.long
def test_one_expert_can_be_trained_alone_and_previews_still_use_both(load, run):
    options = {"name": "w", "model": {"model_kwargs": {"train_high_noise": False}}}
    assert [expert.name for expert in load("wan22_14b", **options).denoiser.transformers] == ["low_noise"]
    done = run("wan22_14b", sample_prompts=["a cat"], **options)
    assert [path.name for path in done.outputs.saves()[None]] == ["w_low_noise.safetensors"]
    assert (len(done.outputs.samples()), done.warnings) == (2, [])


def test_network_weight_scales_the_lora(load):
    parts = load(dataset={"network_weight": 0.5})
    batch, ups = parts.batches.at(0), parts.denoiser.parameters()[1::2]
    for up in ups:
        up.data.normal_()
    half = parts.stepper.loss(batch)
    for up in ups:
        up.data /= 2
    torch.testing.assert_close(parts.stepper.loss(replace(batch, strength=1.0)), half)


def test_lora_dropout_acts_in_training_only(load):
    parts = load(network={"dropout": 0.5})
    for parameter in parts.denoiser.parameters():
        parameter.data.normal_()
    batch = parts.batches.at(0)
    assert parts.stepper.loss(batch) != parts.stepper.loss(batch)
    with parts.denoiser.for_inference():
        assert parts.stepper.loss(batch) == parts.stepper.loss(batch)


def test_layer_filters(load):
    filters = {"only_if_contains": ["transformer.single_transformer_blocks.1."], "ignore_if_contains": ["attn", "norm"]}
    (lora,) = load(network={"network_kwargs": filters}).denoiser.adapters.values()
    assert list(lora.layers) == ["single_transformer_blocks.1.proj_mlp", "single_transformer_blocks.1.proj_out"]
    with pytest.raises(JobError, match="leaves no layer"):
        load(network={"network_kwargs": {"only_if_contains": ["unet"]}})


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.overloadpacket.__name__, kwargs or {}))
        return func(*args, **kwargs or {})


@pytest.mark.long_but("wan21_14b")
@pytest.mark.parametrize("key", MODELS)
def test_a_step_uses_fused_attention_with_no_mask_and_nothing_that_syncs(load, key):
    parts = load(key, train={"dtype": "bf16"})
    batch = parts.batches.at(0)
    parts.stepper.step([batch])
    with _Operations() as operations:
        parts.stepper.step([batch])
    names = {name for name, _ in operations.seen}
    # Reading a value, a shape that depends on values, or a tensor made from Python data.
    assert not names & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}
    assert {"_fused_adamw_", "_scaled_dot_product_flash_attention_for_cpu"} <= names
    assert not any("softmax" in name or options.get("attn_mask") is not None for name, options in operations.seen)


def test_the_step_benchmark_runs():
    options = "--device cpu --layers 1 --heads 2 --resolution 64 --pairs 2"
    pairs = benchmark.measure(benchmark.parse(options.split()))
    assert len(pairs) == 2
    assert all(seconds > 0 for pair in pairs for seconds in pair)
