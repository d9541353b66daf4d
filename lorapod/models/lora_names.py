"""The names that LoRA files give to each family's Linear layers, beside diffusers' own.

Most trainers use the names in the model's original code. `#` stands for a block's index.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class LoraNames:
    # Each original name, with diffusers' names. A fused layer has several, in the order of its rows.
    original: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Layers outside the main blocks that have no other name than diffusers'.
    unchanged: tuple[str, ...] = ()
    # The original name of a layer whose output is shift and then scale. diffusers has the two halves the other way.
    swapped: str | None = None
    # How the original names start of the layers that ComfyUI does not find under diffusers' names.
    unmapped_in_comfyui: tuple[str, ...] = ()

    def name_for_comfyui(self, layer: str) -> str | None:
        """Return a layer's original name, if ComfyUI knows it by no other."""
        originals = (original for original, layers in self.original.items() if layers == (layer,))
        return next((original for original in originals if original.startswith(self.unmapped_in_comfyui)), None)


def _inside(original: str, module: str, layers: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Name the layers of a module in full. The parts of a fused layer are separated by spaces."""
    return {f"{original}.{name}": tuple(f"{module}.{part}" for part in layers[name].split()) for name in layers}


def _single(layers: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    return {original: (name,) for original, name in layers.items()}


_QKV = "attn.to_q attn.to_k attn.to_v"
_TEXT_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}
_DOUBLE_ATTENTION = {
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": _TEXT_QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
}
_FINAL_MODULATION = "final_layer.adaLN_modulation.1"
_FLUX_ENDS = _single(
    {
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "final_layer.linear": "proj_out",
        _FINAL_MODULATION: "norm_out.linear",
    }
)

_FLUX_DOUBLE = _DOUBLE_ATTENTION | {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    # XLabs' trainer
    "processor.qkv_lora1": _QKV,
    "processor.qkv_lora2": _TEXT_QKV,
    "processor.proj_lora1": "attn.to_out.0",
    "processor.proj_lora2": "attn.to_add_out",
}
_FLUX_SINGLE = {
    "linear1": f"{_QKV} proj_mlp",
    "linear1_qkv": _QKV,
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
    # XLabs' trainer
    "processor.qkv": _QKV,
    "processor.proj": "proj_out",
}
FLUX_NAMES = LoraNames(
    original={
        **_inside("double_blocks.#", "transformer_blocks.#", _FLUX_DOUBLE),
        **_inside("single_blocks.#", "single_transformer_blocks.#", _FLUX_SINGLE),
        **_inside("time_in", "time_text_embed.timestep_embedder", _EMBEDDER),
        **_inside("vector_in", "time_text_embed.text_embedder", _EMBEDDER),
        **_inside("guidance_in", "time_text_embed.guidance_embedder", _EMBEDDER),
        **_FLUX_ENDS,
    },
    swapped=_FINAL_MODULATION,
)

_FLUX2_DOUBLE = _DOUBLE_ATTENTION | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_FLUX2_SINGLE = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_FLUX2_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
FLUX2_NAMES = LoraNames(
    original={
        **_inside("double_blocks.#", "transformer_blocks.#", _FLUX2_DOUBLE),
        **_inside("single_blocks.#", "single_transformer_blocks.#", _FLUX2_SINGLE),
        **_inside("time_in", "time_guidance_embed.timestep_embedder", _EMBEDDER),
        **_single({f"{module}.lin": f"{module}.linear" for module in _FLUX2_MODULATIONS}),
        **_FLUX_ENDS,
    },
    swapped=_FINAL_MODULATION,
    unmapped_in_comfyui=("time_in", *_FLUX2_MODULATIONS),
)

_FLUX3_BLOCK = {
    "q_proj": "attn.to_q",
    "k_proj": "attn.to_k",
    "v_proj": "attn.to_v",
    "qkv": _QKV,  # in ComfyUI's files
    "attn_out": "attn.to_out.0",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_FLUX3_MODULATIONS = {f"{stream}.lin": f"{stream}.linear" for stream in ("image", "image_cond", "txt")}
_FLUX3_FINAL_MODULATION = "final_layer.image.adaLN_modulation.1"
FLUX3_NAMES = LoraNames(
    original={
        **_inside("content_mode_blocks.image.#", "mode_blocks.image.#", _FLUX3_BLOCK),
        **_inside("content_mode_blocks.image_cond.#", "mode_blocks.image_cond.#", _FLUX3_BLOCK),
        **_inside("txt_mode_blocks.#", "txt_mode_blocks.#", _FLUX3_BLOCK),
        **_inside("single_blocks.#", "single_transformer_blocks.#", _FLUX3_BLOCK),
        **_inside("time_in", "timestep_embedder", _EMBEDDER),
        **_inside("emb_in", "x_embedders", {"image": "image", "image_cond": "image_cond"}),
        **_inside("early_stream_modulations", "early_stream_modulations", _FLUX3_MODULATIONS),
        **_inside("single_stream_modulations", "single_stream_modulations", _FLUX3_MODULATIONS),
        "txt_in": ("context_embedder",),
        "final_layer.image.linear": ("proj_out",),
        _FLUX3_FINAL_MODULATION: ("norm_out.linear",),
    },
    swapped=_FLUX3_FINAL_MODULATION,
    unmapped_in_comfyui=("time_in", "txt_in", "emb_in", "early_stream", "single_stream", "final_layer"),
)

_KREA2_BLOCK = {
    "attn.wq": "attn.to_q",
    "attn.wk": "attn.to_k",
    "attn.wv": "attn.to_v",
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "mlp.gate": "ff.gate",
    "mlp.up": "ff.up",
    "mlp.down": "ff.down",
}
KREA2_NAMES = LoraNames(
    original={
        **_inside("blocks.#", "transformer_blocks.#", _KREA2_BLOCK),
        **_inside("txtfusion.layerwise_blocks.#", "text_fusion.layerwise_blocks.#", _KREA2_BLOCK),
        **_inside("txtfusion.refiner_blocks.#", "text_fusion.refiner_blocks.#", _KREA2_BLOCK),
        **_inside("tmlp", "time_embed", {"0": "linear_1", "2": "linear_2"}),
        **_inside("txtmlp", "txt_in", {"1": "linear_1", "3": "linear_2"}),
        "txtfusion.projector": ("text_fusion.projector",),
        "first": ("img_in",),
        "tproj.1": ("time_mod_proj",),
        "last.linear": ("final_layer.linear",),
    }
)

_QWEN_ENDS = (
    "time_text_embed.timestep_embedder.linear_1",
    "time_text_embed.timestep_embedder.linear_2",
    "img_in",
    "norm_out.linear",
    "proj_out",
)
QWEN_NAMES = LoraNames(unchanged=(*_QWEN_ENDS, "txt_in"))
QWEN21_NAMES = LoraNames(
    original=_inside("transformer_blocks.#.img_mlp", "transformer_blocks.#.img_mlp", {"gate_up": "gate_layer proj"}),
    unchanged=(*_QWEN_ENDS, "txt_in.in_layer", "txt_in.out_layer", "modulation.1"),
)

_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_WAN_EMBEDDER = {"0": "linear_1", "2": "linear_2"}
WAN_NAMES = LoraNames(
    original={
        **_inside("blocks.#.self_attn", "blocks.#.attn1", _WAN_ATTENTION),
        **_inside("blocks.#.cross_attn", "blocks.#.attn2", _WAN_ATTENTION),
        **_inside("blocks.#.ffn", "blocks.#.ffn", {"0": "net.0.proj", "2": "net.2"}),
        **_inside("time_embedding", "condition_embedder.time_embedder", _WAN_EMBEDDER),
        **_inside("text_embedding", "condition_embedder.text_embedder", _WAN_EMBEDDER),
        "time_projection.1": ("condition_embedder.time_proj",),
        "head.head": ("proj_out",),
    }
)

_ZIMAGE_BLOCK = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    "attention.out": "attention.to_out.0",
    **{f"feed_forward.w{number}": f"feed_forward.w{number}" for number in (1, 2, 3)},
}
_ZIMAGE_FINAL = {"linear": "linear", "adaLN_modulation.1": "adaLN_modulation.1"}
ZIMAGE_NAMES = LoraNames(
    original={
        **_inside("layers.#", "layers.#", _ZIMAGE_BLOCK),
        **_inside("noise_refiner.#", "noise_refiner.#", _ZIMAGE_BLOCK),
        **_inside("context_refiner.#", "context_refiner.#", _ZIMAGE_BLOCK),
        **_inside("final_layer", "all_final_layer.2-1", _ZIMAGE_FINAL),
        "x_embedder": ("all_x_embedder.2-1",),
    },
    unchanged=("noise_refiner.#.adaLN_modulation.0", "t_embedder.mlp.0", "t_embedder.mlp.2", "cap_embedder.1"),
)
