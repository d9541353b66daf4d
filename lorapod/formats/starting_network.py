"""The kind, rank and factor of the adapter that a job trains when it starts from a file."""

from collections.abc import Collection, Mapping
from typing import Any

from lorapod.config.lokr import group_count, lokr_shape
from lorapod.config.schema import SQUARE_FACTOR, NetworkConfig
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.formats.lora_check import CheckedLora, block_layers, shapes_of
from lorapod.formats.lora_file import starting_error
from lorapod.formats.lora_keys import Shape, matrix_shape, weight_shape, without_index
from lorapod.models import Model

_MAX_RANK = 1024  # that a job can have
_Layer = Mapping[str, Shape]  # the shapes of its tensors, by role


def network_values(
    model: Model, network: NetworkConfig, given: Collection[str], loras: Collection[CheckedLora], least_rank: int
) -> dict[str, Any]:
    """Return the values of `network` with which the job can start from these files.

    The keys in `given` were set by the user, and a file that does not fit them is an error. The others follow the
    files. A rank that follows them is at least `least_rank`.
    """
    name = " and ".join(dict.fromkeys(lora.name for lora in loras))
    kinds = {"lokr" if lora.is_lokr else "lora" for lora in loras}
    if len(kinds) > 1:
        raise JobError("weights", f"The starting files {name} are a LoRA and a LoKr. Give two of one kind.")
    (kind,) = kinds
    if "type" in given and network.type != kind:
        problem = "is a LoKr, but this job trains a LoRA" if kind == "lokr" else "is a LoRA, but this job trains a LoKr"
        raise starting_error(name, f"{problem}. Set {param_name('network_type')} to {kind}, or remove it")

    layers = _trained_layers(model, network, loras)
    role = "lokr_w2_b" if kind == "lokr" else "down"
    file_rank = max((layer[role][0] for layer in layers if role in layer), default=0)
    is_rank_given = not {"linear", "rank"}.isdisjoint(given)
    rank = network.lora_rank if is_rank_given or not file_rank else max(file_rank, least_rank)
    values: dict[str, Any] = {"type": kind, "linear": min(rank, _MAX_RANK)}
    if kind == "lokr":
        values["lokr_factor"] = _factor(name, network, "lokr_factor" in given, layers)
        has_room = _has_room_for_whole_matrices(network.model_copy(update=values | {"lokr_full_rank": False}), layers)
        is_full = network.lokr_full_rank if "lokr_full_rank" in given else not (file_rank and has_room)
        values["lokr_full_rank"] = is_full
        if is_full:
            return values | {"linear": network.lora_rank}
        if not has_room:
            fix = f"Remove {param_name('lora_rank')}, and set network.lokr_full_rank to true or remove it"
            raise starting_error(name, f"has layers of full rank, but this job has rank {rank}. {fix}")

    if file_rank > _MAX_RANK:
        raise starting_error(name, f"has rank {file_rank}, but a job can have at most {_MAX_RANK}. Give a smaller LoRA")
    if file_rank > rank:
        fix = f"Set {param_name('lora_rank')} to {file_rank} or more, or remove it"
        raise starting_error(name, f"has rank {file_rank}, but this job has rank {rank}. {fix}")
    return values


def _trained_layers(model: Model, network: NetworkConfig, loras: Collection[CheckedLora]) -> list[_Layer]:
    """List the files' layers that the job trains. The others are kept as they are, whatever their rank."""
    in_blocks = set(map(without_index, block_layers(model, model.stock_config)))
    return [
        shapes_of(layer, lora.header)
        for lora in loras
        for layer in lora.layers
        if any(without_index(name) in in_blocks and network.network_kwargs.admits(name) for name in layer.targets)
    ]


def _factor(name: str, network: NetworkConfig, is_given: bool, layers: list[_Layer]) -> int:
    """Return a factor that cuts every layer into the same groups as the file does."""
    groups = {(weight_shape(layer) or (), matrix_shape(layer, "lokr_w1") or ()) for layer in layers}
    group_counts = sorted({count for _, counts in groups for count in counts if 1 < count <= _MAX_RANK}, reverse=True)
    for factor in (network.lokr_factor, SQUARE_FACTOR, *group_counts):
        if all(counts == tuple(group_count(side, factor) for side in shape) for shape, counts in groups):
            if is_given and factor != network.lokr_factor:
                raise starting_error(name, f"has another factor. Set network.lokr_factor to {factor}, or remove it")
            return factor
    raise starting_error(name, "has layers of different factors. Give a LoKr that was trained with one factor")


def _has_room_for_whole_matrices(network: NetworkConfig, layers: list[_Layer]) -> bool:
    """Tell whether a LoKr with these settings trains w2 whole in every layer in which the file has it whole."""
    shapes = {weight_shape(layer) for layer in layers if "lokr_w2" in layer}
    return all(lokr_shape(network, *shape).rank is None for shape in shapes if shape)
