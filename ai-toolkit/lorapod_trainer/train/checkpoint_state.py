"""A checkpoint's content: all that the next step depends on, as plain data and tensors. Nothing is pickled."""

from dataclasses import dataclass
from typing import Any

import safetensors
import torch
from torch import Tensor

from lorapod.formats.checkpoint import Checkpoint
from lorapod.formats.metrics import TrainingHistory
from lorapod_trainer.runtime.host_buffers import HostCopies
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.step import Stepper


@dataclass(frozen=True)
class Snapshot:
    """A copy of the training state on the host, which later steps do not change."""

    state: dict[str, Any]  # with {"tensor": name} in the place of each tensor
    tensors: dict[str, Tensor]


def capture(stepper: Stepper, history: TrainingHistory, best_weights: BestWeights, copies: HostCopies) -> Snapshot:
    """Copy the training state to the host.

    It needs no position in the data and no random state: each micro-batch follows from the seed and its index.
    """
    state = {
        **stepper.state(),
        "losses": torch.tensor(history.losses, dtype=torch.float64),
        "history": history.model_dump(),
        "picks": best_weights.tensors,
        "precision": stepper.denoiser.plan.precision,
        "keeps_layers": any(adapter.kept for adapter in stepper.denoiser.adapters.values()),
    }
    tensors: dict[str, Tensor] = {}
    plain_state = _extract_tensors(state, "", tensors)
    return Snapshot(plain_state, {name: copies.copy(name, tensor) for name, tensor in tensors.items()})


def read(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a checkpoint's state, with its tensors loaded."""
    return _load(checkpoint, checkpoint.state)


def read_history(checkpoint: Checkpoint | None) -> TrainingHistory:
    """Return the losses and evaluations in a checkpoint, or an empty history."""
    if checkpoint is None:
        return TrainingHistory()
    losses = _load(checkpoint, checkpoint.state["losses"]).tolist()
    return TrainingHistory.model_validate(checkpoint.state["history"] | {"losses": losses})


def _extract_tensors(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of a nested value into `tensors`, and return the value with their names in their place."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {key: _extract_tensors(item, f"{name}/{key}".lstrip("/"), tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_tensors(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    return value


def _load(checkpoint: Checkpoint, tree: Any) -> Any:
    """Return a part of the checkpoint's state, with each tensor's name replaced by the tensor."""
    with safetensors.safe_open(checkpoint.path, "pt") as file:

        def with_tensors(value: Any) -> Any:
            if isinstance(value, list):
                return [with_tensors(item) for item in value]
            if not isinstance(value, dict):
                return value
            if value.keys() == {"tensor"}:
                # Without the clone, the file would stay mapped after it is deleted.
                return file.get_tensor(value["tensor"]).clone()
            return {key: with_tensors(item) for key, item in value.items()}

        return with_tensors(tree)
