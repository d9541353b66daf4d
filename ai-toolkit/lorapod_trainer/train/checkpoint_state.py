"""Everything that the next step depends on, as plain data and tensors. Nothing is pickled."""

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
    """A copy on the host, which training leaves alone."""

    state: dict[str, Any]
    tensors: dict[str, Tensor]


def capture(stepper: Stepper, history: TrainingHistory, picks: BestWeights, copies: HostCopies) -> Snapshot:
    """A micro-batch and all its draws follow from the seed and its index, so the step is the data position."""
    state = stepper.state() | {"losses": torch.tensor(history.losses, dtype=torch.float64)}
    state |= {"history": history.model_dump(), "picks": picks.tensors}
    state["precision"] = stepper.denoiser.plan.precision
    tensors: dict[str, Tensor] = {}
    return Snapshot(_flattened(state, "", tensors), {name: copies.copy(name, live) for name, live in tensors.items()})


def read(checkpoint: Checkpoint) -> dict[str, Any]:
    return _load(checkpoint, checkpoint.state)


def history_in(checkpoint: Checkpoint | None) -> TrainingHistory:
    if checkpoint is None:
        return TrainingHistory()
    losses = _load(checkpoint, checkpoint.state["losses"]).tolist()
    return TrainingHistory.model_validate(checkpoint.state["history"] | {"losses": losses})


def _flattened(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {key: _flattened(item, f"{name}/{key}".lstrip("/"), tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_flattened(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    return value


def _load(checkpoint: Checkpoint, tree: Any) -> Any:
    with safetensors.safe_open(checkpoint.path, "pt") as file:

        def filled(value: Any) -> Any:
            if isinstance(value, dict):
                if value.keys() == {"tensor"}:
                    return file.get_tensor(value["tensor"]).clone()  # or it would keep the pruned file mapped
                return {key: filled(item) for key, item in value.items()}
            return [filled(item) for item in value] if isinstance(value, list) else value

        return filled(tree)
