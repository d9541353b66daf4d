"""The transformers' blocks as numbers: their layers, and what a token costs in them.

The factors are those of diffusers' blocks under our LoRA, read from traces of three and four blocks at 8,192 and
16,384 tokens. `benchmarks/planner.py` checks the result at other shapes and at full depth.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lorapod.models import Family

Stream = Literal["image", "text", "both", "once"]  # the tokens that pass through a layer


@dataclass(frozen=True)
class Layer:
    name: str
    out_features: int
    in_features: int
    stream: Stream

    @property
    def size(self) -> int:
        return self.out_features * self.in_features


@dataclass(frozen=True, kw_only=True)
class Block:
    layers: tuple[Layer, ...]
    kept: Mapping[int, float]  # bytes for the backward pass outside the MLP, for each feature of a token, by itemsize
    kept_compiled: float  # the same for a compiled block, in bf16
    moved: int  # bytes that operations other than products read and write in a step, likewise
    launches: int  # kernels and matrix products in a step, counted on the stub GPU
    launches_compiled: int
    joint: bool = True  # text and image attend to each other, or else the image to itself and then to the text


@dataclass(frozen=True, kw_only=True)
class Architecture:
    width: int
    heads: int
    mlp_width: int
    text_width: int
    blocks: tuple[tuple[str, Block], ...]
    other_parameters: int  # outside the blocks' Linears; those in fp32 count twice

    @property
    def kinds(self) -> list[Block]:
        """Return one block of each kind, in the transformer's order."""
        return list({id(block): block for _, block in self.blocks}.values())


def architecture_of(family: Family, config: Mapping[str, Any]) -> Architecture:
    """What `config` leaves out is the diffusers class's default."""
    heads = config.get("num_attention_heads", 40 if family == "wan" else 24)
    d = heads * config.get("attention_head_dim", 128)
    if family == "wan":
        mlp, text, depth = config.get("ffn_dim", 13824), config.get("text_dim", 4096), config.get("num_layers", 40)
        layers = [
            *_square("attn1", "to_q to_k to_v to_out.0", d, "image"),
            *_square("attn2", "to_q to_out.0", d, "image"),
            *_square("attn2", "to_k to_v", d, "text"),
            *_mlp("ffn", d, mlp, "image"),
        ]
        block = Block(
            layers=tuple(layers),
            kept={2: 46.2, 4: 60.4},
            kept_compiled=30,
            moved=1050,
            launches=157,
            launches_compiled=72,
            joint=False,
        )
        other = d * (text + 9 * d + 700) + depth * (29 * d + mlp) + 2**19
        return Architecture(
            width=d,
            heads=heads,
            mlp_width=mlp,
            text_width=text,
            blocks=_named("blocks", block, depth),
            other_parameters=other,
        )
    if family == "qwen":
        text, depth = config.get("joint_attention_dim", 3584), config.get("num_layers", 60)
        both = _two_streams(d, "img_mod.1", "txt_mod.1", "img_mlp", "txt_mlp")
        blocks = _named(
            "transformer_blocks",
            Block(layers=both, kept={2: 38, 4: 60.2}, kept_compiled=24, moved=570, launches=278, launches_compiled=131),
            depth,
        )
        other = d * (text + 3 * d + 400) + depth * 31 * d + 2**20
        return Architecture(
            width=d, heads=heads, mlp_width=4 * d, text_width=text, blocks=blocks, other_parameters=other
        )
    text = config.get("joint_attention_dim", 4096)
    both = _two_streams(d, "norm1.linear", "norm1_context.linear", "ff", "ff_context")
    single = (
        Layer("norm.linear", 3 * d, d, "once"),
        Layer("proj_mlp", 4 * d, d, "both"),
        Layer("proj_out", d, 5 * d, "both"),
        *_square("attn", "to_q to_k to_v", d, "both"),
    )
    doubles, singles = config.get("num_layers", 19), config.get("num_single_layers", 38)
    blocks = (
        *_named(
            "transformer_blocks",
            Block(layers=both, kept={2: 32, 4: 60.2}, kept_compiled=24, moved=700, launches=198, launches_compiled=127),
            doubles,
        ),
        *_named(
            "single_transformer_blocks",
            Block(layers=single, kept={2: 30, 4: 44}, kept_compiled=20, moved=670, launches=99, launches_compiled=47),
            singles,
        ),
    )
    other = d * (text + 5 * d + 1500) + (31 * doubles + 12 * singles) * d
    return Architecture(width=d, heads=heads, mlp_width=4 * d, text_width=text, blocks=blocks, other_parameters=other)


def _named(prefix: str, block: Block, depth: int) -> tuple[tuple[str, Block], ...]:
    return tuple((f"{prefix}.{index}", block) for index in range(depth))


def _square(prefix: str, names: str, width: int, stream: Stream) -> list[Layer]:
    return [Layer(f"{prefix}.{name}", width, width, stream) for name in names.split()]


def _mlp(prefix: str, width: int, inner: int, stream: Stream) -> list[Layer]:
    return [Layer(f"{prefix}.net.0.proj", inner, width, stream), Layer(f"{prefix}.net.2", width, inner, stream)]


def _two_streams(width: int, image_mod: str, text_mod: str, image_mlp: str, text_mlp: str) -> tuple[Layer, ...]:
    return (
        *(Layer(name, 6 * width, width, "once") for name in (image_mod, text_mod)),
        *_square("attn", "to_q to_k to_v to_out.0", width, "image"),
        *_square("attn", "add_q_proj add_k_proj add_v_proj to_add_out", width, "text"),
        *_mlp(image_mlp, width, 4 * width, "image"),
        *_mlp(text_mlp, width, 4 * width, "text"),
    )
