"""The eight models at their real size on the meta device, which has shapes but no data."""

from typing import Any

import torch

from lorapod.jobfile.presets import load_preset
from lorapod.jobfile.schema import Process
from lorapod.jobfile.text import parse_process
from lorapod.models import Expert, Model
from lorapod_trainer.batches import Batch
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.families import Conditioning, Family, family_of

META = torch.device("meta")
# Where a real config differs from its diffusers class's defaults.
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "flux_dev": {"guidance_embeds": True},
    "wan21_1b": {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
}
_FLUX_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
}
_TEXT_TOKENS = {"qwen_image": 64, "qwen_image_edit": 1434, "qwen_image_edit_2509": 264}


def preset_process(model: Model, **train: Any) -> Process:
    block = load_preset(model)
    block["train"] |= train
    return parse_process(block)


def meta_family(model: Model, process: Process) -> Family:
    return family_of(model)(model, {}, process.model.model_kwargs, META, torch.bfloat16)


def meta_transformer(family: Family, **config: Any) -> Any:
    """In the dtypes that loading gives it."""
    with META:
        transformer = family.transformer_class(**_TRANSFORMERS.get(family.model.key, {}) | config)
    precise = set(transformer._keep_in_fp32_modules or ())
    for name, parameter in transformer.named_parameters():
        if not precise & set(name.split(".")):
            parameter.data = parameter.data.to(family.dtype)
    return transformer


def meta_denoiser(family: Family, process: Process, **config: Any) -> Denoiser:
    return Denoiser(family, {expert: meta_transformer(family, **config) for expert in family.model.experts}, process, 0)


def meta_vae(family: Family) -> Any:
    with META:
        return family.vae_class(**(_FLUX_VAE if family.model.family == "flux" else {}))


def meta_batch(model: Model, expert: Expert, size: tuple[int, int], frames: int = 1, controls: int = 1) -> Batch:
    def latents(width: int, height: int, frames: int = 1) -> torch.Tensor:
        return torch.empty(1, 16, (frames - 1) // 4 + 1, height // 8, width // 8, device=META)

    shapes = {"sequence": (_TEXT_TOKENS[model.key], 3584) if model.family == "qwen" else (512, 4096)}
    text = {name: torch.empty(1, *shape, device=META, dtype=torch.bfloat16) for name, shape in shapes.items()}
    if model.family == "flux":
        text["pooled"] = torch.empty(1, 768, device=META, dtype=torch.bfloat16)
    control = latents(*size) if model.max_controls == 1 else latents(1024, 1024)
    return Batch(
        latents=latents(*size, frames),
        noise=latents(*size, frames),
        levels=torch.empty(1, device=META),
        weights=torch.empty(1, 1, 1, 1, 1, device=META),
        conditioning=Conditioning(text, [control] * min(controls, model.max_controls)),
        expert=expert,
        strength=1.0,
    )
