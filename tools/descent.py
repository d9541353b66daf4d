"""Pretraining's optimiser: Muon for the hidden matrices, which learns far more from a CPU's few steps, else AdamW."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

_RATE, _MOMENTUM = 2e-3, 0.95


def descend(model: nn.Module, loss: Callable[[], Tensor], steps: int, is_hidden: Callable[[str], bool]) -> None:
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    momenta = {
        weight: torch.zeros_like(weight) for name, weight in named.items() if weight.ndim > 1 and is_hidden(name)
    }
    adam = torch.optim.AdamW([w for w in named.values() if w not in momenta], betas=(0.9, 0.99), weight_decay=0)
    started, losses = time.monotonic(), []
    for step in range(steps):
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(list(named.values()), 1)
        rate = adam.param_groups[0]["lr"] = _RATE * min((step + 1) / 100, 1, 2 * (1 - step / steps))
        adam.step()
        for weight, momentum in momenta.items():
            if (gradient := weight.grad) is not None:
                direction = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                weight.data.sub_(_orthogonal(direction.flatten(1)).reshape(weight.shape), alpha=rate)
        model.zero_grad()
        losses.append(value.item())
        if len(losses) % math.ceil(steps / 20) == 0:
            mean, seconds = statistics.fmean(losses[-100:]), time.monotonic() - started
            print(f"{type(model).__name__}, step {len(losses)} of {steps}: {mean:.4f}, {seconds:.0f} s", flush=True)


def _orthogonal(matrix: Tensor) -> Tensor:
    """By Newton-Schulz, at the size of an AdamW update. torch's own Muon works in bf16, which on most CPUs takes
    several times as long as the step."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix * 0.2 * math.sqrt(matrix.shape[1])
