"""Qwen-Image-2.1, which both generates and edits."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage21, QwenImage21Transformer2DModel
from torch import Tensor, nn
from transformers import Qwen3VLModel, Qwen3VLProcessor

from lorapod.core.errors import JobError
from lorapod.data.views import Prompt
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families import patches
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.causal_vae import CausalVae
from lorapod_trainer.families.chat import USER_CLOSING, USER_OPENING, plain_text
from lorapod_trainer.families.qwen21_forward import (
    TOKENS_PER_SLOT,
    BlockCausalProcessor,
    forward,
    interleaved,
    text_runs,
)
from lorapod_trainer.families.ragged_text import RaggedText
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout

# The model was trained on this exact system turn, whose tokens are then dropped.
_SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"


class Qwen21(CausalVae, RaggedText, Family):
    """The text encoder leaves a slot for each 2x2 tokens of a control, which the transformer fills with its latents.

    The encoder's rows in those slots are never read, and would take 8 MB a control. So an encoded prompt has none.
    """

    transformer_class = QwenImage21Transformer2DModel
    vae_class = AutoencoderKLQwenImage21
    depth_keys = ("num_layers",)
    layout = Layout(blocks=("transformer_blocks",), shared_inputs=BlockCausalProcessor.SHARED_INPUTS)

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        processor = Qwen3VLProcessor.from_pretrained(self.paths["processor"], trust_remote_code=False)
        processor.tokenizer.padding_side = "right"  # so that a prompt's positions do not depend on its batch
        dropped = len(processor.tokenizer(_SYSTEM_TURN).input_ids)
        encoder = self.load(Qwen3VLModel, "text_encoder", qtype)
        encoder.language_model.norm = nn.Identity()  # the transformer reads the last layer before this norm

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            pictures = [view.read()[0] for prompt in prompts for view in prompt.pictures]
            options: dict[str, Any] = {"truncation": True, "max_length": dropped + self.model.spec.text.max_tokens}
            if pictures:
                # The processor would enlarge a small picture, whose slots would then outnumber its latents.
                options = {"images": pictures, "do_resize": False}
            inputs = processor(text=list(map(_chat, prompts)), padding=True, return_tensors="pt", **options)
            is_slot = inputs["input_ids"] == processor.image_token_id
            is_real = inputs["attention_mask"].bool()
            is_real[:, :dropped] = False
            for prompt, slots, real in zip(prompts, is_slot, is_real, strict=True):
                self._check_slots(prompt, slots[real])
            # The inputs include mm_token_type_ids, from which the encoder takes the pictures' positions.
            hidden = encoder(**inputs.to(self.device), use_cache=False).last_hidden_state
            return [{"sequence": rows[keep]} for rows, keep in zip(hidden, is_real & ~is_slot, strict=True)]

        return encode

    def _check_slots(self, prompt: Prompt, is_slot: Tensor) -> None:
        """Raise unless the controls' slots are where the forward pass expects them."""
        tokens = [self.model.spec.latent.tokens(view.size) for view in prompt.pictures]
        text = torch.zeros(1, int((~is_slot).sum()), dtype=torch.bool)
        if not torch.equal(_with_slots(text, tokens, True)[0], is_slot):
            raise JobError(
                "weights",
                f"The processor in {self.paths['processor']} puts control images in other places of the prompt than "
                f"{self.model.title}'s does. Use the stock processor.",
            )

    def encode_pixels(self, vae: Any, pixels: Tensor) -> Tensor:
        opaque = torch.ones_like(pixels[:, :1])
        return super().encode_pixels(vae, torch.cat([pixels, opaque], dim=1))

    def decode_latents(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode to RGBA, and show it on white. The colour of a transparent pixel means nothing."""
        colours, alpha = super().decode_latents(vae, latents).split([3, 1], dim=1)
        return torch.lerp(torch.ones_like(colours), colours, (alpha + 1) / 2)

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        transformer.set_attn_processor(BlockCausalProcessor(attention))
        transformer.forward = functools.partial(forward, transformer)

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        pictures = [*(control.to(noisy.dtype) for control in conditioning.controls), noisy]  # controls stay clean
        *control_tokens, target_tokens = (self.model.spec.latent.tokens_in(latents.shape) for latents in pictures)
        text = conditioning.text["sequence"]
        mask = conditioning.text.get("mask")
        is_slot = _with_slots(text.new_zeros(text.shape[:2], dtype=torch.bool), control_tokens, True)
        tokens = transformer(
            hidden_states=torch.cat([latents.flatten(2).transpose(1, 2) for latents in pictures], dim=1),
            timestep=patches.unit_timestep(levels, noisy),
            encoder_hidden_states=_with_slots(text, control_tokens, 0),
            encoder_hidden_states_mask=None if mask is None else _with_slots(mask, control_tokens, 1),
            img_shapes=[[tuple(latents.shape[2:]) for latents in pictures]] * len(noisy),
            img_mask=F.pad(is_slot, (0, target_tokens // TOKENS_PER_SLOT), value=True),
            return_dict=False,
        )[0]
        return tokens[:, -target_tokens:].transpose(1, 2).unflatten(2, noisy.shape[2:])

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        tokens = self.model.spec.latent.tokens_in(latent_shape)
        return Shift.by_tokens(tokens, (256, 0.5), (8192, 0.9), terminal=0.02)

    def lora_stem(self, module: str) -> str:
        # ComfyUI joins two layers of each MLP, and does not find their halves under the prefix `diffusion_model`.
        return f"transformer.{module}"


def _chat(prompt: Prompt) -> str:
    pictures = " ".join(f"<image{number}>{_PICTURE}" for number in range(1, len(prompt.pictures) + 1))
    caption = plain_text(prompt.text) or " "
    return f"{_SYSTEM_TURN}{USER_OPENING}{pictures}{caption}{USER_CLOSING}"


def _with_slots(text: Tensor, control_tokens: Sequence[int], value: float) -> Tensor:
    """Insert the controls' slots into (batch, text tokens, ...), and fill them with `value`."""
    runs = text.split(text_runs(text.shape[1], len(control_tokens)), dim=1)
    slots = [text.new_full((len(text), tokens // TOKENS_PER_SLOT, *text.shape[2:]), value) for tokens in control_tokens]
    return torch.cat(interleaved(runs, slots), dim=1)
