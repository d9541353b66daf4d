import math
import random
import statistics

import diffusers
import numpy as np
import pytest
import torch

from lorapod.config.schema import TrainConfig
from lorapod_trainer import flow

THREE = flow.Shift(3)


def sampled_levels(shift=THREE, within=(0, 1), **train):
    rng = random.Random(0)
    return np.array([flow.draw_level(rng, TrainConfig(**train), shift, within) for _ in range(4000)])


def test_sigmoid_is_the_sigmoid_of_a_standard_normal():
    logits = torch.logit(torch.tensor(sampled_levels()))
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(
    "train",
    [{"timestep_type": "linear"}, {"timestep_type": "weighted"}, {"linear_timesteps": True}],
    ids=["linear", "weighted", "linear_timesteps"],
)
def test_linear_is_uniform_on_its_grid(train):
    levels = sampled_levels(**train)
    assert (levels.min(), levels.max()) == (0.002, 1)
    assert np.quantile(levels, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.02)


@pytest.mark.parametrize("name", ["shift", "flux_shift"])
def test_shift_moves_a_uniform_distribution(name):
    assert np.quantile(sampled_levels(timestep_type=name), [0.25, 0.5]) == pytest.approx([0.5, 0.75], abs=0.02)


def test_content_leans_to_noise_and_style_away_from_it():
    medians = [
        np.median(sampled_levels(timestep_type="linear", content_or_style=bias)) for bias in ("content", "style")
    ]
    assert medians == pytest.approx([0.875, 0.125], abs=0.02)


def test_an_experts_levels_are_the_distribution_restricted_to_its_range():
    high, low = (sampled_levels(within=within, timestep_type="linear") for within in ((0.875, 1), (0, 0.875)))
    assert (high.min(), low.max()) == (0.876, 0.875)
    assert np.median(sampled_levels(within=(0.875, 1))) == pytest.approx(
        0.903, abs=0.004
    )  # the sigmoid's tail, not flat


def test_loss_weights():
    grid = [step / 1000 for step in range(1, 1001)]
    weighted, bell = TrainConfig(timestep_type="weighted"), TrainConfig(linear_timesteps=True)
    assert [flow.loss_weight(s, weighted) for s in (1, 0.9, 0.45, 0.001)] == pytest.approx([0.91, 1.51, 0.865, 0.45])
    for train in (weighted, bell):
        assert statistics.fmean(flow.loss_weight(s, train) for s in grid) == pytest.approx(1, abs=0.01)
    assert flow.loss_weight(1, bell) == 0
    assert flow.loss_weight(0.3, TrainConfig()) == 1


def test_weighted_wins_over_linear_timesteps():
    both = TrainConfig(timestep_type="weighted", linear_timesteps=True)
    assert [flow.loss_weight(level, both) for level in (1, 0.9)] == pytest.approx([0.91, 1.51])


@pytest.mark.long_but("wan21_1b-64-3-None")
@pytest.mark.parametrize(
    ("key", "side", "factor", "terminal"),
    [
        ("flux_dev", 32, math.exp(0.5), None),
        ("flux_dev", 128, math.exp(1.15), None),
        ("flux_dev", 256, math.exp(3.23), None),  # not clamped
        ("qwen_image", 128, math.exp(0.5 + 0.4 * 3840 / 7936), 0.02),
        ("wan21_1b", 64, 3, None),
        ("wan22_14b", 64, 5, None),
    ],
)
def test_each_familys_shift(load, key, side, factor, terminal):
    shift = load(key).family.shift((1, 16, 1, side, side))
    assert (shift.factor, shift.terminal) == (pytest.approx(factor), terminal)


def test_a_schedule_is_diffusers():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2, shift_terminal=0.02)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / 7, 7))
    assert flow.Shift(2, 0.02).schedule(7) == pytest.approx(scheduler.sigmas.tolist(), abs=1e-6)
    assert flow.Shift(2, 0.02).schedule(1) == [1, 0]


def test_the_target_is_noise_minus_latents():
    latents, noise, weights = (
        torch.full((2, 1, 1, 1, 1), 1.0),
        torch.full((2, 1, 1, 1, 1), 4.0),
        torch.tensor([1, 3]).view(2, 1, 1, 1, 1),
    )
    assert flow.flow_loss(noise - latents, latents, noise, weights, "mse") == 0
    assert flow.flow_loss(torch.zeros_like(noise), latents, noise, weights, "mse") == 18
    assert flow.flow_loss(torch.zeros_like(noise), latents, noise, weights, "mae") == 6
