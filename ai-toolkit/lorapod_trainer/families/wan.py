"""Wan 2.1, and Wan 2.2 with its two experts."""

import html
from collections.abc import Sequence
from typing import Any

import ftfy
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch import Tensor
from transformers import UMT5EncoderModel

from lorapod.data.views import Prompt
from lorapod.formats.lora_keys import INDEX, without_index
from lorapod.models.lora_names import WAN_NAMES
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.causal_vae import CausalVae
from lorapod_trainer.families.processors import CrossProcessor
from lorapod_trainer.families.solvers import Solver, UniPc
from lorapod_trainer.families.umt5 import Umt5Tokenizer
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout

_SHIFTS = {"wan21": 3.0, "wan22_14b": 5.0, "wan22_14b_i2v": 5.0}
_SAMPLING_SHIFT = 3.0  # in the scheduler of each of Wan's diffusers repos
# ComfyUI knows only Wan's original layer names; diffusers converts them back.
_ORIGINAL_NAMES = {name: original for original, (name,) in WAN_NAMES.original.items()}


class Wan(CausalVae, Family):
    transformer_class = WanTransformer3DModel
    vae_class = AutoencoderKLWan
    depth_keys = ("num_layers",)
    layout = Layout(
        blocks=("blocks",),
        shared_inputs=(("attn1.to_q", "attn1.to_k", "attn1.to_v"), ("attn2.to_k", "attn2.to_v")),
    )
    precise = ("condition_embedder", "proj_out")
    draws_fp32_noise = True

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        tokenizer = Umt5Tokenizer(self.paths["tokenizer"])
        encoder = self.load(UMT5EncoderModel, "text_encoder", qtype)

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            texts = [_cleaned(prompt.text) for prompt in prompts]
            ids, mask = tokenizer(texts, self.model.spec.text.max_tokens)
            mask = mask.to(self.device)
            hidden = encoder(ids.to(self.device), attention_mask=mask).last_hidden_state
            return [{"sequence": rows[keep.bool()]} for rows, keep in zip(hidden, mask, strict=True)]

        return encode

    def stack_text(self, items: list[Tensors]) -> Tensors:
        """Pad each text with zeros to the full length. The transformer attends to all rows, and expects those zeros."""
        length = self.model.spec.text.max_tokens
        sequences = [item["sequence"] for item in items]
        return {"sequence": torch.stack([F.pad(rows, (0, 0, 0, length - len(rows))) for rows in sequences])}

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        transformer.set_attn_processor(CrossProcessor(attention))

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        latents = noisy
        if self.model.starts_from_picture:
            (start,) = conditioning.controls
            latents = torch.cat([noisy, self._given_frames(noisy), start.to(noisy.dtype)], dim=1)
        return transformer(
            hidden_states=latents,
            timestep=levels * 1000,  # stays fp32
            encoder_hidden_states=conditioning.text["sequence"],
            return_dict=False,
        )[0]

    def _given_frames(self, noisy: Tensor) -> Tensor:
        """Return the mask of the frames that are given, with a channel for each frame of a latent frame.

        The first latent frame holds only the start picture, so all of its channels are 1.
        """
        items, _, frames, height, width = noisy.shape
        first = noisy.new_ones(items, self.model.spec.latent.temporal, 1, height, width)
        return F.pad(first, (0, 0, 0, 0, 0, frames - 1))

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        return Shift(_SHIFTS[self.model.arch])

    def solver(self, latent_shape: Sequence[int], steps: int) -> Solver:
        return UniPc(_SAMPLING_SHIFT, steps)

    def lora_stem(self, module: str) -> str:
        original = _ORIGINAL_NAMES[without_index(module)]
        return f"diffusion_model.{original.replace(INDEX, module.partition('.')[2].partition('.')[0])}"


def _cleaned(text: str) -> str:
    """Repair mojibake, undo HTML escapes and collapse white space, as the stock pipeline does."""
    unescaped = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(unescaped.split())
