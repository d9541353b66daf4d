"""A transformer's blocks as numbers: their layers, and what a token costs in them.

Each family's factors are those of diffusers' blocks under our LoRA, read from traces of three and four blocks at 8,192
and 16,384 tokens. `benchmarks/planner.py` checks the result at other shapes and at full depth.

The `repr` of an `Architecture` is hashed into the names of compile caches and timing files. Renaming or reordering a
field here makes every worker lose those files.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

# The tokens that pass through a layer. "image" is the target and its controls, and "both" is those and the text.
# "once" is one row for each sample, as in a modulation layer. "twice" has a second row for the controls.
Stream = Literal["target", "controls", "image", "text", "both", "once", "twice"]


@dataclass(frozen=True)
class Layer:
    """One Linear of a block, named relative to the block."""

    name: str
    out_features: int
    in_features: int
    stream: Stream

    @property
    def size(self) -> int:
        return self.out_features * self.in_features


@dataclass(frozen=True, kw_only=True)
class Block:
    """One kind of transformer block. Byte counts are for each feature of each token."""

    layers: tuple[Layer, ...]
    kept: Mapping[int, float]  # bytes kept for the backward pass outside the MLP, by the dtype's item size
    kept_compiled: float  # the same for a compiled block, in bf16
    moved: int  # bytes read and written in a step by operations other than matrix products
    launches: int  # kernels and matrix products in a step, counted on the stub GPU
    launches_compiled: int
    joint: bool  # True: text and image attend to each other. False: the block's `stream` attends to itself

    @property
    def stream(self) -> Stream:
        """The tokens that the block passes on. Unless it is joint, its first layer that takes tokens says which."""
        if self.joint:
            return "both"
        return next(layer.stream for layer in self.layers if layer.stream != "once")

    @property
    def has_cross_attention(self) -> bool:
        """Whether the block's tokens also attend to the text, in a second attention that leaves the text as it is."""
        return self.stream not in ("both", "text") and any(layer.stream == "text" for layer in self.layers)

    @property
    def size(self) -> int:
        """The number of weights in the block's Linears."""
        return sum(layer.size for layer in self.layers)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    width: int
    heads: int
    # Values for each token. `kept_in_mlp` is what a block's MLP keeps for the backward pass.
    kept_in_mlp: float
    backward_temporaries: float  # the most that a block's backward pass needs beside what was kept
    forward_temporaries: float  # the peak of a pass that keeps nothing
    text_width: int
    blocks: tuple[tuple[str, Block], ...]  # with their module names, in the order in which they run
    other_parameters: int  # outside the blocks' Linears; those in fp32 count twice

    @property
    def kinds(self) -> list[Block]:
        """Return one block of each kind, in the transformer's order."""
        return list({id(block): block for _, block in self.blocks}.values())

    @property
    def graphs(self) -> list[list[Block]]:
        """Group the kinds of block that share a compiled graph, as they differ only in the tokens that they get."""
        groups: dict[object, list[Block]] = {}
        for kind in self.kinds:
            shapes = tuple((layer.name, layer.out_features, layer.in_features) for layer in kind.layers)
            groups.setdefault((kind.joint, shapes), []).append(kind)
        return list(groups.values())

    @property
    def stream(self) -> Stream:
        """The longest sequence that passes through a block."""
        return "both" if any(kind.joint for kind in self.kinds) else "image"


def repeated(prefix: str, block: Block, depth: int) -> tuple[tuple[str, Block], ...]:
    """Name `depth` equal blocks as a ModuleList does."""
    return tuple((f"{prefix}.{index}", block) for index in range(depth))


def square_layers(prefix: str, names: str, width: int, stream: Stream) -> list[Layer]:
    """Describe layers whose input and output have the same width. `names` is separated by spaces."""
    return [Layer(f"{prefix}.{name}", width, width, stream) for name in names.split()]


def mlp_layers(prefix: str, width: int, inner_width: int, stream: Stream) -> list[Layer]:
    """Describe the two layers of diffusers' FeedForward."""
    return [
        Layer(f"{prefix}.net.0.proj", inner_width, width, stream),
        Layer(f"{prefix}.net.2", width, inner_width, stream),
    ]


def double_stream_layers(
    width: int, *, image_modulation: str, text_modulation: str, image_mlp: str, text_mlp: str
) -> tuple[Layer, ...]:
    """Describe a block that has separate weights for the image and for the text."""
    return (
        Layer(image_modulation, 6 * width, width, "once"),
        Layer(text_modulation, 6 * width, width, "once"),
        *square_layers("attn", "to_q to_k to_v to_out.0", width, "image"),
        *square_layers("attn", "add_q_proj add_k_proj add_v_proj to_add_out", width, "text"),
        *mlp_layers(image_mlp, width, 4 * width, "image"),
        *mlp_layers(text_mlp, width, 4 * width, "text"),
    )
