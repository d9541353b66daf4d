import diffusers
import torch
import transformers
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

from tests.support import stock
from tests.support.families.base import BaseReference, prepare_latents_of
from tests.support.tiny_flux import WIDTH
from tests.support.tiny_parts import CAUSAL_VAE, HEADS, qwen_tokenizer

SCHEDULE = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
_COUNTS = (20_430_401_088, 840, 147_456_000)


class Reference(BaseReference):
    stem = r"diffusion_model\.transformer_blocks\.\d+\.[\w.]+"
    counts = dict.fromkeys(
        ("qwen_image", "qwen_image_edit", "qwen_image_edit_2509", "qwen_image_2512", "qwen_image_edit_2511"), _COUNTS
    )
    idle_layers = tuple(
        f"transformer_blocks.59.{name}" for name in ("attn.to_add_out", "txt_mlp.net.0.proj", "txt_mlp.net.2")
    )

    def components(self, blocks):
        tokenizer = qwen_tokenizer()
        token = tokenizer.convert_tokens_to_ids
        config = transformers.Qwen2_5_VLConfig(
            text_config={
                "vocab_size": len(tokenizer),
                "hidden_size": WIDTH,
                "intermediate_size": 128,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "initializer_range": 0.2,  # large enough for positions to show in the output
                "bos_token_id": token("<|endoftext|>"),
                "eos_token_id": token("<|im_end|>"),
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]},
            },
            vision_config={
                "depth": 1,
                "hidden_size": WIDTH,
                "intermediate_size": 64,
                "num_heads": 2,
                "out_hidden_size": WIDTH,
                "fullatt_block_indexes": [0],
            },
            image_token_id=token("<|image_pad|>"),
            video_token_id=token("<|video_pad|>"),
            vision_start_token_id=token("<|vision_start|>"),
            vision_end_token_id=token("<|vision_end|>"),
        )
        parts = {
            "tokenizer": tokenizer,
            "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
            "vae": diffusers.AutoencoderKLQwenImage(**CAUSAL_VAE),
            "transformer": diffusers.QwenImageTransformer2DModel(
                joint_attention_dim=WIDTH,
                axes_dims_rope=(8, 12, 12),
                num_layers=blocks,
                **HEADS,
                **self.model.identifying_config,
            ),
        }
        if self.model.max_controls:
            parts["processor"] = _processor(tokenizer, max_pixels=12845056)
        return parts

    def shorten_prompts(self, folder):
        if self.model.max_controls:
            _processor(qwen_tokenizer(), max_pixels=112 * 112).save_pretrained(folder / "processor")

    def load_pipeline(self, folder, dtype=torch.float32):
        pipeline = super().load_pipeline(folder, dtype)
        if self.model.max_controls:
            stock.give_image_positions(pipeline)
        return pipeline

    def shrink_controls(self, monkeypatch, shrunk):
        for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus):

            def stock_size(area, ratio, calculate=module.calculate_dimensions):
                return calculate(shrunk(area), ratio)

            monkeypatch.setattr(module, "calculate_dimensions", stock_size)

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        options = super().call_options(size, frames, controls)
        del options["guidance_scale"]
        return options | {"true_cfg_scale": guidance, "negative_prompt": "" if guidance > 1 else None}

    def use_preview_schedule(self, pipeline):
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE)

    def noised_latents(self, pipeline, frames, noise, level):
        return prepare_latents_of(diffusers.QwenImageImg2ImgPipeline, pipeline, frames, noise, level)

    def as_pipeline_latents(self, pipeline, latents):
        return pipeline._pack_latents(latents, 1, 16, *latents.shape[-2:])


def _processor(tokenizer, max_pixels):
    images = transformers.Qwen2VLImageProcessor(min_pixels=3136, max_pixels=max_pixels)
    return transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())
