"""FLUX.3 [klein] base."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLFlux2, Flux3Transformer2DModel
from torch import Tensor
from transformers import Qwen3VLModel, Qwen3VLProcessor

from lorapod.data.views import Prompt
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families import flux3_forward
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.chat import plain_text
from lorapod_trainer.families.flux2_vae import Flux2Vae
from lorapod_trainer.families.ragged_text import RaggedText
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout

_ENCODER_LAYERS = range(4, 33, 4)  # the hidden states that are joined; 0 would be the embeddings
_PADDING_POSITION = 1  # of every padding token in the text encoder, as when the model was trained
_POSITION_STEP = 0.5  # from one row or column of tokens to the next
_SHIFT = 6.93
# The names in Black Forest Labs' code, which are the only ones that ComfyUI maps.
_NATIVE_BLOCKS = {
    "mode_blocks.image": "content_mode_blocks.image",
    "mode_blocks.image_cond": "content_mode_blocks.image_cond",
    "txt_mode_blocks": "txt_mode_blocks",
    "single_transformer_blocks": "single_blocks",
}
_NATIVE_LAYERS = {
    "attn.to_q": "q_proj",
    "attn.to_k": "k_proj",
    "attn.to_v": "v_proj",
    "attn.to_out.0": "attn_out",
    "ff.linear_in": "mlp_in",
    "ff.linear_out": "mlp_out",
}


class Flux3(Flux2Vae, RaggedText, Family):
    transformer_class = Flux3Transformer2DModel
    vae_class = AutoencoderKLFlux2
    depth_keys = ("num_layers", "num_single_layers")
    layout = Layout(blocks=tuple(_NATIVE_BLOCKS), shared_inputs=(("attn.to_q", "attn.to_k", "attn.to_v"),))
    draws_fp32_noise = True

    @property
    def vae_dtype(self) -> torch.dtype:
        return torch.float32

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        """Load the encoder. Each prompt is padded to a multiple of 80 tokens, and the model attends to those rows."""
        text = self.model.spec.text
        processor = Qwen3VLProcessor.from_pretrained(self.paths["text_encoder"], trust_remote_code=False)
        encoder = self.load(Qwen3VLModel, "text_encoder", qtype).language_model  # it never sees a picture

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            chats = [[{"role": "user", "content": plain_text(prompt.text)}] for prompt in prompts]
            texts = [processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
            tokens = processor.tokenizer(texts, truncation=True, max_length=text.max_tokens)
            lengths = [text.rows(len(ids)) for ids in tokens.input_ids]
            inputs = processor.tokenizer.pad(
                tokens, padding="max_length", max_length=max(lengths), padding_side="right", return_tensors="pt"
            ).to(self.device)
            positions = torch.arange(max(lengths), device=self.device).where(
                inputs.attention_mask.bool(), _PADDING_POSITION
            )
            states = encoder(**inputs, position_ids=positions, output_hidden_states=True, use_cache=False).hidden_states
            joined = torch.cat([states[layer] for layer in _ENCODER_LAYERS], dim=-1)
            return [{"sequence": rows[:length]} for rows, length in zip(joined, lengths, strict=True)]

        return encode

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        transformer.set_attn_processor(flux3_forward.Flux3Processor(attention))
        transformer.forward = functools.partial(flux3_forward.forward, transformer)

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        text = conditioning.text["sequence"]
        optional: dict[str, Any] = {}
        if conditioning.controls:  # they stay clean
            controls = conditioning.controls
            tokens = torch.cat([_as_tokens(latents) for latents in controls], dim=1)
            ids = [_image_ids(latents, -number) for number, latents in enumerate(controls, 1)]
            optional |= {"image_cond_hidden_states": tokens.to(noisy.dtype), "image_cond_ids": torch.cat(ids)}
        if "mask" in conditioning.text:
            optional["attention_kwargs"] = {"text_mask": conditioning.text["mask"]}
        velocity = transformer(
            hidden_states=_as_tokens(noisy),
            encoder_hidden_states=text,
            timestep=levels.to(noisy.dtype),
            img_ids=_image_ids(noisy, 0),
            txt_ids=_text_ids(text),
            return_dict=False,
            **optional,
        )[0]
        return velocity.transpose(1, 2).unflatten(2, noisy.shape[2:])

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        return Shift(_SHIFT)

    def lora_stem(self, module: str) -> str:
        block = self.layout.block_of(module)
        if block is None:
            return f"diffusion_model.{module}"
        blocks, _, index = block.rpartition(".")
        layer = module.removeprefix(f"{block}.")
        return f"diffusion_model.{_NATIVE_BLOCKS[blocks]}.{index}.{_NATIVE_LAYERS[layer]}"


def _as_tokens(latents: Tensor) -> Tensor:
    """Rearrange (batch, channels, 1, rows, columns) to (batch, rows * columns, channels)."""
    return latents.flatten(2).transpose(1, 2).contiguous()


def _image_ids(latents: Tensor, last_id: int) -> Tensor:
    """Return (0, row / 2, column / 2, `last_id`) for each token. Only the last id tells the pictures apart."""
    axes = [torch.arange(count, device=latents.device) * _POSITION_STEP for count in latents.shape[-2:]]
    rows, columns = torch.meshgrid(axes, indexing="ij")
    return torch.stack([torch.zeros_like(rows), rows, columns, torch.full_like(rows, last_id)], dim=-1).flatten(0, 1)


def _text_ids(text: Tensor) -> Tensor:
    """Return (0, 0, 0, index) for each token."""
    indexes = torch.arange(text.shape[1], dtype=torch.float32, device=text.device)
    return F.pad(indexes[:, None], (3, 0))
