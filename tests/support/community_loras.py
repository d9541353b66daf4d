"""LoRA files as other trainers write them. Nothing here uses lorapod's own table of names.

The original names are those in the models' code, as kohya's sd-scripts, musubi-tuner, OneTrainer and ComfyUI have it.
"""

import json
from dataclasses import dataclass

import safetensors.torch
import torch

_QKV = ["attn.to_q", "attn.to_k", "attn.to_v"]
_DOUBLE = {
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
}
_FLUX_ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_FLUX3 = dict(zip(["q_proj", "k_proj", "v_proj"], _QKV, strict=True))
_FLUX3 |= {"attn_out": "attn.to_out.0", "mlp_in": "ff.linear_in", "mlp_out": "ff.linear_out"}
_KREA2 = dict(zip(["attn.wq", "attn.wk", "attn.wv"], _QKV, strict=True))
_KREA2 |= {"attn.wo": "attn.to_out.0", "attn.gate": "attn.to_gate"}
_KREA2 |= {f"mlp.{name}": f"ff.{name}" for name in ("gate", "up", "down")}
_ZIMAGE = {"attention.qkv": [f"attention.to_{name}" for name in "qkv"], "attention.out": "attention.to_out.0"}
_WAN = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
# For each family: a module's original name, its name in diffusers, and its layers. Other layers have one name only.
_MODULES = {
    "flux": [
        ("double_blocks.{}.", "transformer_blocks.{}.", _DOUBLE),
        ("double_blocks.{}.img_", "transformer_blocks.{}.", {"mod.lin": "norm1.linear"}),
        ("double_blocks.{}.txt_", "transformer_blocks.{}.", {"mod.lin": "norm1_context.linear"}),
        ("double_blocks.{}.img_mlp.", "transformer_blocks.{}.ff.net.", {"0": "0.proj", "2": "2"}),
        ("double_blocks.{}.txt_mlp.", "transformer_blocks.{}.ff_context.net.", {"0": "0.proj", "2": "2"}),
        ("single_blocks.{}.", "single_transformer_blocks.{}.", {"linear1": [*_QKV, "proj_mlp"], "linear2": "proj_out"}),
        ("single_blocks.{}.", "single_transformer_blocks.{}.", {"modulation.lin": "norm.linear"}),
        ("time_in.", "time_text_embed.timestep_embedder.linear_", {"in_layer": "1", "out_layer": "2"}),
        ("vector_in.", "time_text_embed.text_embedder.linear_", {"in_layer": "1", "out_layer": "2"}),
        ("guidance_in.", "time_text_embed.guidance_embedder.linear_", {"in_layer": "1", "out_layer": "2"}),
        ("", "", _FLUX_ENDS),
    ],
    "flux2": [
        ("double_blocks.{}.", "transformer_blocks.{}.", _DOUBLE),
        ("double_blocks.{}.img_mlp.", "transformer_blocks.{}.ff.linear_", {"0": "in", "2": "out"}),
        ("double_blocks.{}.txt_mlp.", "transformer_blocks.{}.ff_context.linear_", {"0": "in", "2": "out"}),
        ("single_blocks.{}.linear", "single_transformer_blocks.{}.attn.", {"1": "to_qkv_mlp_proj", "2": "to_out"}),
        ("time_in.", "time_guidance_embed.timestep_embedder.linear_", {"in_layer": "1", "out_layer": "2"}),
        ("double_stream_modulation_", "double_stream_modulation_", {"img.lin": "img.linear", "txt.lin": "txt.linear"}),
        ("single_stream_modulation.", "single_stream_modulation.", {"lin": "linear"}),
        ("", "", _FLUX_ENDS),
    ],
    "flux3": [
        ("content_mode_blocks.image.{}.", "mode_blocks.image.{}.", _FLUX3),
        ("content_mode_blocks.image_cond.{}.", "mode_blocks.image_cond.{}.", _FLUX3),
        ("txt_mode_blocks.{}.", "txt_mode_blocks.{}.", _FLUX3),
        ("single_blocks.{}.", "single_transformer_blocks.{}.", _FLUX3),
        ("time_in.", "timestep_embedder.linear_", {"in_layer": "1", "out_layer": "2"}),
        ("emb_in.", "x_embedders.", {"image": "image", "image_cond": "image_cond"}),
        *(
            (f"{stage}_stream_modulations.{mode}.", f"{stage}_stream_modulations.{mode}.", {"lin": "linear"})
            for stage in ("early", "single")
            for mode in ("image", "image_cond", "txt")
        ),
        ("final_layer.image.", "", {"linear": "proj_out", "adaLN_modulation.1": "norm_out.linear"}),
        ("", "", {"txt_in": "context_embedder"}),
    ],
    "krea2": [
        ("blocks.{}.", "transformer_blocks.{}.", _KREA2),
        ("txtfusion.layerwise_blocks.{}.", "text_fusion.layerwise_blocks.{}.", _KREA2),
        ("txtfusion.refiner_blocks.{}.", "text_fusion.refiner_blocks.{}.", _KREA2),
        ("tmlp.", "time_embed.linear_", {"0": "1", "2": "2"}),
        ("txtmlp.", "txt_in.linear_", {"1": "1", "3": "2"}),
        ("", "", {"first": "img_in", "tproj.1": "time_mod_proj", "last.linear": "final_layer.linear"}),
        ("txtfusion.", "text_fusion.", {"projector": "projector"}),
    ],
    "qwen": [],
    "qwen21": [
        ("transformer_blocks.{}.img_mlp.", "transformer_blocks.{}.img_mlp.", {"gate_up": ["gate_layer", "proj"]})
    ],
    "wan": [
        ("blocks.{}.self_attn.", "blocks.{}.attn1.", _WAN),
        ("blocks.{}.cross_attn.", "blocks.{}.attn2.", _WAN),
        ("blocks.{}.ffn.", "blocks.{}.ffn.net.", {"0": "0.proj", "2": "2"}),
        ("time_embedding.", "condition_embedder.time_embedder.linear_", {"0": "1", "2": "2"}),
        ("text_embedding.", "condition_embedder.text_embedder.linear_", {"0": "1", "2": "2"}),
        ("", "", {"time_projection.1": "condition_embedder.time_proj", "head.head": "proj_out"}),
    ],
    "zimage": [
        *((f"{blocks}.{{}}.", f"{blocks}.{{}}.", _ZIMAGE) for blocks in ("layers", "noise_refiner", "context_refiner")),
        ("final_layer.", "all_final_layer.2-1.", {"linear": "linear", "adaLN_modulation.1": "adaLN_modulation.1"}),
        ("", "", {"x_embedder": "all_x_embedder.2-1"}),
    ],
}


@dataclass(frozen=True)
class Form:
    prefix: str
    has_original_names: bool
    suffixes: tuple[str, str] = ("lora_A.weight", "lora_B.weight")
    alpha: str | None = None  # where it is: "tensors", "metadata" or "beside"


_DOWN_UP = ("lora_down.weight", "lora_up.weight")
FORMS = {
    "kohya": Form("lora_unet_", True, _DOWN_UP, "tensors"),  # also musubi-tuner's
    "ai_toolkit": Form("diffusion_model.", True),
    "comfyui": Form("diffusion_model.", True, _DOWN_UP, "tensors"),
    "onetrainer_comfy": Form("diffusion_model.", True, alpha="tensors"),
    "onetrainer_original": Form("", True, alpha="tensors"),
    "onetrainer_flat": Form("lora_transformer_", False, _DOWN_UP, "tensors"),
    "onetrainer_dotted": Form("transformer.", False, _DOWN_UP, "tensors"),
    "diffusers": Form("transformer.", False, alpha="metadata"),
    "peft": Form("base_model.model.", False, alpha="beside"),
    "peft_state_dict": Form("", False, ("lora_A.default.weight", "lora_B.default.weight")),
}


def write_lora(path, model, transformer, form, *, wanted=lambda name: True, dtype=torch.float32, rslora=False):
    """Write a LoRA of rank 2 or 3 for each wanted Linear layer of a stock transformer.

    Return the change of each layer's weight, as (up, down), by diffusers' names.
    """
    form = FORMS[form]
    linears = {name: layer for name, layer in transformer.named_modules() if isinstance(layer, torch.nn.Linear)}
    layers = _original_layers(model, linears) if form.has_original_names else {name: [name] for name in linears}
    generator = torch.Generator().manual_seed(len(str(path)))
    tensors = {}
    changes = {}
    config = {"r": 2, "lora_alpha": 1.0, "use_rslora": rslora, "rank_pattern": {}, "alpha_pattern": {}}
    for number, (name, parts) in enumerate(item for item in layers.items() if wanted(item[1][0])):
        rank, alpha = (2, 1.0) if number % 3 else (3, 6.0)
        heights = [linears[part].out_features for part in parts]
        width = linears[parts[0]].in_features
        down = (torch.randn(rank, width, generator=generator) / width**0.5).to(dtype)
        up = (torch.randn(sum(heights), rank, generator=generator) / 10).to(dtype)
        stem = form.prefix + (name.replace(".", "_") if form.prefix.endswith("_") else name)
        tensors |= {f"{stem}.{form.suffixes[0]}": down, f"{stem}.{form.suffixes[1]}": up}
        if form.alpha == "tensors":
            tensors[f"{stem}.alpha"] = torch.tensor(alpha, dtype=dtype)
        if rank != config["r"]:
            config["rank_pattern"][f"^{name}"] = rank
            config["alpha_pattern"][f"^{name}"] = alpha
        scaled = up.float() * (alpha / (rank**0.5 if rslora else rank) if form.alpha else 1)
        if parts == ["norm_out.linear"] != [name]:
            shift, scale = scaled.chunk(2)
            scaled = torch.cat([scale, shift])
        changes |= {part: (rows, down.float()) for part, rows in zip(parts, scaled.split(heights), strict=True)}

    config["target_modules"] = list(changes)
    metadata = {}
    if form.alpha == "metadata":
        metadata["lora_adapter_metadata"] = json.dumps({f"transformer.{key}": value for key, value in config.items()})
    if form.alpha == "beside":
        path.with_name("adapter_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, path, metadata or None)
    return changes


def _original_layers(model, linears):
    layers = {}
    for original, module, names in _MODULES[model.family]:
        for index in range(len(linears)) if "{}" in module else [0]:
            for name, parts in names.items():
                parts = [module.format(index) + part for part in ([parts] if isinstance(parts, str) else parts)]
                if parts[0] in linears:
                    layers[original.format(index) + name] = parts
    renamed = {part for parts in layers.values() for part in parts}
    return layers | {name: [name] for name in linears if name not in renamed}
