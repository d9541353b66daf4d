"""Small LoRA files whose layers have the real sizes. They need no torch."""

import numpy as np
import safetensors.numpy

FLUX_LAYER = "lora_unet_double_blocks_0_img_attn_proj"  # 3072 x 3072
WAN_LAYER = "diffusion_model.blocks.0.self_attn.q"  # 5120 x 5120 in the 14B models


def lora(stem=FLUX_LAYER, rank=8, height=3072, width=3072):
    """Return the shapes of one layer's tensors, by key."""
    return {f"{stem}.lora_down.weight": (rank, width), f"{stem}.lora_up.weight": (height, rank), f"{stem}.alpha": ()}


def lokr(stem=FLUX_LAYER, factor=8, rank=None, height=3072):
    w2 = (height // factor, 3072 // factor)
    parts = {"lokr_w2_a": (w2[0], rank), "lokr_w2_b": (rank, w2[1])} if rank else {"lokr_w2": w2}
    return {f"{stem}.{role}": shape for role, shape in {"lokr_w1": (factor, factor), **parts}.items()}


def save(path, shapes, value=1, dtype=np.float16):
    safetensors.numpy.save_file({key: np.full(shape, value, dtype) for key, shape in shapes.items()}, path)
    return str(path)
