"""DINOv2, which describes a picture and each of its patches. It runs on the CPU, so it takes none of a plan's VRAM."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional

SIZE = (224, 224)  # a picture is stretched to this, so that no part of it is cut off
# ImageNet's statistics, which DINOv2 was trained with.
_MEAN = (0.485, 0.456, 0.406)
_DEVIATION = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Features:
    """What the encoder sees in one picture. Each vector has a length of 1."""

    whole: Tensor  # (width,)
    patches: Tensor  # (patches, width)
    foreground: Tensor  # (patches,): each patch's share of the encoder's attention. They add up to 1


class ImageEncoder:
    def __init__(self, folder: Path) -> None:
        with torch.random.fork_rng(devices=[]):
            self._model, loaded = transformers.Dinov2Model.from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",  # the others do not return their attention weights
                use_safetensors=True,
                local_files_only=True,
                output_loading_info=True,
            )
        if loaded["missing_keys"]:
            raise ValueError(f"{folder} lacks {len(loaded['missing_keys'])} of DINOv2's tensors")

    @torch.no_grad()
    def encode(self, picture: Image.Image) -> Features:
        """Encode one picture. In a batch, its last bits would depend on the others."""
        pixels = np.array(picture.convert("RGB").resize(SIZE, Image.Resampling.BICUBIC))
        scaled = (torch.from_numpy(pixels) / 255 - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)
        output = self._model(scaled.permute(2, 0, 1)[None], output_attentions=True)
        tokens = functional.normalize(output.last_hidden_state[0], dim=-1)  # the class token, and then the patches
        if not tokens.isfinite().all():
            raise ValueError("the encoder's output is not finite")
        attention = output.attentions[-1][0, :, 0, 1:]  # (heads, patches), from the class token
        foreground = (attention / attention.sum(dim=1, keepdim=True)).mean(dim=0)
        return Features(whole=tokens[0], patches=tokens[1:], foreground=foreground)
