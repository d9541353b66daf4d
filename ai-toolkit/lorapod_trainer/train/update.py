"""An optimiser update that is undone on the device if a gradient is not finite. The host never has to know."""

import collections
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_Key = tuple[int, str]  # a weight's index, and the name of one of its tensors


@torch.no_grad()
def clip_and_update(optimizer: Optimizer, weights: Sequence[nn.Parameter], max_norm: float | None) -> Tensor:
    """Update `weights`, which all have gradients. Return a float32 scalar: 1 if the update was skipped, else 0."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    is_bad = ~norm.isfinite()
    skipped = is_bad.float()
    if max_norm:
        torch.nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
    if optimizer.defaults.get("fused"):
        optimizer.found_inf = skipped  # type: ignore[attr-defined]  # the flag that torch's GradScaler sets
        optimizer.step()
    else:
        _update_or_restore(optimizer, weights, gradients, is_bad)
    return skipped


def _update_or_restore(
    optimizer: Optimizer, weights: Sequence[nn.Parameter], gradients: Sequence[Tensor], is_bad: Tensor
) -> None:
    """Update with an optimiser that cannot skip a step by itself, and undo the update if `is_bad`.

    What the optimiser counts on the host, such as its steps, still advances.
    """
    before = _tensors_of(optimizer, weights)
    copies: dict[_Key, Tensor] = {}
    for keys in _by_dtype(before):
        copies.update(zip(keys, torch._foreach_mul([before[key] for key in keys], 1), strict=True))
    # Bad gradients become zero, or Prodigy would keep a NaN forever. They are multiplied as integers,
    # because NaN times zero is NaN.
    torch._foreach_mul_([gradient.view(torch.int32) for gradient in gradients], (~is_bad).int())
    optimizer.step()
    # State that is new has seen only zero gradients. Products with 0 and 1 are exact, and take few kernels.
    after = {key: tensor for key, tensor in _tensors_of(optimizer, weights).items() if key in copies}
    for keys in _by_dtype(after):
        new = [after[key] for key in keys]
        old = [copies[key] for key in keys]
        torch._foreach_mul_(new, (~is_bad).to(new[0].dtype))
        torch._foreach_mul_(old, is_bad.to(new[0].dtype))
        torch._foreach_add_(new, old)


def _tensors_of(optimizer: Optimizer, weights: Sequence[nn.Parameter]) -> dict[_Key, Tensor]:
    """Return the weights, and the optimiser's state for them that is on their device. A shared tensor comes once."""
    tensors: dict[_Key, Tensor] = {}
    seen: set[int] = set()
    for index, weight in enumerate(weights):
        for name, value in {"weight": weight, **optimizer.state.get(weight, {})}.items():
            if isinstance(value, Tensor) and value.device == weight.device and id(value) not in seen:
                seen.add(id(value))
                tensors[index, name] = value
    return tensors


def _by_dtype(tensors: dict[_Key, Tensor]) -> Iterable[list[_Key]]:
    groups = collections.defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.dtype].append(key)
    return groups.values()
