"""What a LoRA or a LoKr adds to the memory and the work of a layer."""

import math
from dataclasses import dataclass

from lorapod.config.lokr import lokr_shape
from lorapod.config.schema import NetworkConfig
from lorapod.models.architecture import Architecture, Layer

# The kernels of one layer's LoKr in a forward pass, beyond those of a LoRA.
_LOKR_LAUNCHES = 2


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """The adapter of one layer. Counts of values are for each row that passes through it.

    A family's record was measured with a LoRA. So the fields with a default count only what goes beyond a LoRA.
    """

    parameters: int
    kept: int  # values that are kept for the backward pass, beside the layer's input
    temporaries: int = 0  # values that exist only while the layer runs
    products: int = 0  # multiplications in a forward pass
    moved: int = 0  # values that a forward pass reads and writes
    launches: int = 0  # in a forward pass, for all rows


def layer_cost(network: NetworkConfig, layer: Layer) -> LayerCost:
    if not network.is_lokr:
        masks = 1 if network.lora_dropout else 0
        rank = network.lora_rank
        return LayerCost(parameters=rank * (layer.in_features + layer.out_features), kept=rank * (1 + masks))
    shape = lokr_shape(network, layer.out_features, layer.in_features)
    width = shape.rank or shape.out_width  # of a group, between the two products
    unmixed = shape.in_groups * width
    kept = shape.out_groups * (shape.rank or 0)
    mixing = math.prod(shape.matrices["lokr_w1"])  # its gradient is first computed for each row
    return LayerCost(
        parameters=shape.parameters,
        kept=kept,
        temporaries=max(unmixed, mixing),  # in traces, the record's own temporaries leave room for the other
        products=unmixed * (shape.in_width + shape.out_groups) + kept * shape.out_width,
        moved=2 * (unmixed + kept + layer.out_features),
        launches=_LOKR_LAUNCHES,
    )


def trained_parameters(network: NetworkConfig, architecture: Architecture) -> int:
    """Count the parameters of one expert's adapter."""
    by_layer = {layer: layer_cost(network, layer).parameters for kind in architecture.kinds for layer in kind.layers}
    return sum(
        by_layer[layer]
        for name, block in architecture.blocks
        for layer in block.layers
        if network.network_kwargs.admits(f"{name}.{layer.name}")
    )


def equivalent_rank(network: NetworkConfig, architecture: Architecture) -> float:
    """Return the rank of a LoRA that has as many parameters as this adapter."""
    return trained_parameters(network, architecture) / trained_parameters(NetworkConfig(linear=1), architecture)


def largest_temporaries(network: NetworkConfig, architecture: Architecture) -> int:
    """Return the most temporary values that any layer's adapter needs for one token."""
    layers = [layer for kind in architecture.kinds for layer in kind.layers if layer.stream not in ("once", "twice")]
    return max(layer_cost(network, layer).temporaries for layer in layers)
