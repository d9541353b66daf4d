"""Qwen-Image and Qwen-Image-Edit, with their later releases."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage, QwenImageTransformer2DModel
from torch import Tensor, nn
from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2Tokenizer, Qwen2VLProcessor

from lorapod.core.errors import JobError
from lorapod.data.views import Prompt
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families import patches
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.causal_vae import CausalVae
from lorapod_trainer.families.chat import DESCRIBING_OPENING, USER_CLOSING, plain_text
from lorapod_trainer.families.processors import JointProcessor, Rotation, real_rotation
from lorapod_trainer.families.ragged_text import RaggedText
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention, Padding
from lorapod_trainer.layers.lora import Layout

# The edit models were trained on this exact system prompt, whose tokens are then dropped.
_EDIT_OPENING = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a "
    "new image that meets the user's requirements while maintaining consistency with the original input "
    "where appropriate.<|im_end|>\n<|im_start|>user\n"
)
_OPENING_TOKENS = {DESCRIBING_OPENING: 34, _EDIT_OPENING: 64}
_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"


class Qwen(CausalVae, RaggedText, Family):
    transformer_class = QwenImageTransformer2DModel
    vae_class = AutoencoderKLQwenImage
    depth_keys = ("num_layers",)
    layout = Layout(
        blocks=("transformer_blocks",),
        shared_inputs=JointProcessor.SHARED_INPUTS,
        modulations=("img_mod.1", "txt_mod.1"),
        time_embedder="time_text_embed",
    )

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        sees_pictures = self.model.control_vision is not None
        opening = _EDIT_OPENING if sees_pictures else DESCRIBING_OPENING
        dropped = _OPENING_TOKENS[opening]
        max_length = self.model.spec.text.max_tokens + dropped
        if sees_pictures:
            processor = Qwen2VLProcessor.from_pretrained(self.paths["processor"], trust_remote_code=False)
            tokenizer = processor.tokenizer
        else:
            processor = None
            tokenizer = Qwen2Tokenizer.from_pretrained(self.paths["tokenizer"])
        tokenizer.padding_side = "right"
        _check_opening_length(tokenizer, opening)
        # Only hidden states are needed, so the output head is dropped. Without pictures, so is the vision tower.
        encoder = self.load(Qwen2_5_VLForConditionalGeneration, "text_encoder", qtype).model
        if not sees_pictures:
            encoder = encoder.language_model

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            texts = [opening + self._user_turn(prompt) + USER_CLOSING for prompt in prompts]
            if processor:
                # PIL images, as the processor divides floats by 255 too. Its mm_token_type_ids go to
                # the encoder, which without them gives image tokens 1-D positions. Nothing is truncated.
                pictures = [view.read()[0] for prompt in prompts for view in prompt.pictures]
                inputs = processor(text=texts, images=pictures, padding=True, return_tensors="pt")
            else:
                inputs = tokenizer(texts, max_length=max_length, padding=True, truncation=True, return_tensors="pt")
            inputs = inputs.to(self.device)
            hidden = encoder(**inputs, use_cache=False).last_hidden_state
            return [
                {"sequence": rows[keep.bool()][dropped:]}
                for rows, keep in zip(hidden, inputs["attention_mask"], strict=True)
            ]

        return encode

    def _user_turn(self, prompt: Prompt) -> str:
        caption = plain_text(prompt.text)
        if self.model.pipeline_class == "QwenImageEditPipeline":  # the later edit models number their pictures
            return _PICTURE + caption
        return "".join(f"Picture {n}: {_PICTURE}" for n in range(1, len(prompt.pictures) + 1)) + caption

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        # The text goes last, so that its padding is at the end of the sequence.
        transformer.set_attn_processor(JointProcessor(attention, text_first=False))
        transformer.pos_embed.register_forward_hook(_as_real_rotation)
        if transformer.config.zero_cond_t:
            _install_clean_control_time(transformer)

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        pictures = [noisy, *(control.to(noisy.dtype) for control in conditioning.controls)]  # controls stay clean
        image = torch.cat([patches.pack(latents) for latents in pictures], dim=1)
        # The mask goes straight to the processor. diffusers' own handling of it waits for the GPU.
        mask = conditioning.text.get("mask")
        attention_kwargs = None
        if mask is not None:
            attention_kwargs = {"padding": Padding.of(mask, image.shape[1], noisy.dtype)}
        tokens = transformer(
            hidden_states=image,
            timestep=patches.unit_timestep(levels, noisy),
            encoder_hidden_states=conditioning.text["sequence"],
            attention_kwargs=attention_kwargs,
            img_shapes=[[(1, *patches.grid(latents.shape)) for latents in pictures]] * len(noisy),
            return_dict=False,
        )[0]
        target_tokens = self.model.spec.latent.tokens_in(noisy.shape)
        return patches.unpack(tokens[:, :target_tokens], noisy.shape)

    def guide(self, conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
        """Apply guidance, and scale each token back to the norm of its conditional prediction, as in diffusers."""
        guided = patches.pack(super().guide(conditional, unconditional, scale))
        ratio = patches.pack(conditional).norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
        return patches.unpack(guided * ratio, conditional.shape)

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        tokens = self.model.spec.latent.tokens_in(latent_shape)
        return Shift.by_tokens(tokens, (256, 0.5), (8192, 0.9), terminal=0.02)

    def lora_stem(self, module: str) -> str:
        return f"diffusion_model.{module}"


class _FirstHalf(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return rows[: len(rows) // 2]


def _install_clean_control_time(transformer: Any) -> None:
    """Prepare a transformer with `zero_cond_t`, whose time embedding has a second row for each item, at time 0."""
    transformer.forward = functools.partial(_forward_with_clean_control_time, transformer)
    # diffusers drops those rows before the text's modulation. They are dropped after it instead, because the LoRA's
    # part of all modulations is computed ahead, from the whole embedding.
    for block in transformer.transformer_blocks:
        block.zero_cond_t = False
        block.txt_mod.append(_FirstHalf())


def _forward_with_clean_control_time(
    transformer: Any,
    *,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    img_shapes: list[list[tuple[int, int, int]]],
    attention_kwargs: dict[str, Any] | None = None,
    return_dict: bool,
) -> tuple[Tensor]:
    """Run diffusers' blocks as its `forward` does. That copies a list to the GPU, which a CUDA graph cannot do."""
    image = transformer.img_in(hidden_states)
    text = transformer.txt_in(transformer.txt_norm(encoder_hidden_states))
    times = torch.cat([timestep, torch.zeros_like(timestep)]).to(image.dtype)
    embedding = transformer.time_text_embed(times, image)  # (2 * batch, width)
    rotation = transformer.pos_embed(img_shapes, max_txt_seq_len=text.shape[1], device=image.device)
    target_tokens = math.prod(img_shapes[0][0])
    is_control = torch.arange(image.shape[1], device=image.device)[None] >= target_tokens  # (1, tokens)
    for block in transformer.transformer_blocks:
        text, image = block(
            hidden_states=image,
            encoder_hidden_states=text,
            encoder_hidden_states_mask=None,
            temb=embedding,
            image_rotary_emb=rotation,
            joint_attention_kwargs=attention_kwargs,
            modulate_index=is_control,
        )
    return (transformer.proj_out(transformer.norm_out(image, embedding[: len(image)])),)


def _check_opening_length(tokenizer: Any, opening: str) -> None:
    actual = len(tokenizer(opening).input_ids)
    expected = _OPENING_TOKENS[opening]
    if actual != expected:
        raise JobError(
            "weights",
            f"The model's tokenizer splits the prompt template into {actual} tokens instead of {expected}, so "
            "captions would be cut in the wrong place. Use Qwen's stock tokenizer.",
        )


def _as_real_rotation(_module: Any, _inputs: Any, tables: tuple[Tensor, Tensor]) -> Rotation:
    """Join the image's and the text's complex rotary tables, and split them into cosines and sines."""
    return real_rotation(torch.cat(tables))
