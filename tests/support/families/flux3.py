import json

import diffusers
import torch
import transformers
from diffusers.modular_pipelines.flux3.decoders import Flux3DecodeStep
from diffusers.modular_pipelines.flux3.encoders import Flux3VaeEncoderStep
from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor

from lorapod.models import MODELS
from tests.support import stock
from tests.support.families.base import BaseReference
from tests.support.tiny_parts import HEADS, flux2_vae, qwen3_tokenizer, qwen3_vl_config, with_random_vectors

_ENCODER_WIDTH = 16
_ENCODER_LAYERS = 33  # the last hidden state is normalised, so it must not be number 32
# As in the real repo: each component's library, class and folder. The tokenizer has no folder of its own.
_INDEX = {
    "transformer": ("diffusers", "Flux3Transformer2DModel", "transformer"),
    "vae": ("diffusers", "AutoencoderKLFlux2", "vae"),
    "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration", "text_encoder"),
    "tokenizer": ("transformers", "Qwen3VLProcessor", "text_encoder"),
    "prompt_upsampler": ("transformers", "Qwen3_5ForConditionalGeneration", "absent"),
    "prompt_upsampler_processor": ("transformers", "Qwen3VLProcessor", "absent"),
}


class Reference(BaseReference):
    stem = (
        r"diffusion_model\.(content_mode_blocks\.image(_cond)?|txt_mode_blocks|single_blocks)\.\d+"
        r"\.([qkv]_proj|attn_out|mlp_in|mlp_out)"
    )
    counts = {"flux3_klein": (5_538_458_368, 258, 80_314_368)}

    def build(self, folder, blocks):
        torch.manual_seed(list(MODELS).index(self.model.key))
        tokenizer = qwen3_tokenizer()
        config = qwen3_vl_config(tokenizer, _ENCODER_LAYERS, _ENCODER_WIDTH)
        config.tie_word_embeddings = True
        encoder = with_random_vectors(transformers.Qwen3VLForConditionalGeneration(config))
        encoder.to(torch.bfloat16).save_pretrained(folder / "text_encoder", max_shard_size="250KB")
        _save_processor(tokenizer, folder / "text_encoder")
        flux2_vae().save_pretrained(folder / "vae")
        transformer = diffusers.Flux3Transformer2DModel(
            num_layers=blocks,
            num_single_layers=blocks,
            joint_attention_dim=8 * _ENCODER_WIDTH,
            axes_dims_rope=(8, 8, 8, 8),
            **HEADS,
        )
        with_random_vectors(transformer).bfloat16().save_pretrained(folder / "transformer", max_shard_size="250KB")

        index = {"_class_name": self.model.pipeline_class, "_blocks_class_name": "Flux3AutoBlocks"}
        for name, (library, class_name, subfolder) in _INDEX.items():
            source = {"pretrained_model_name_or_path": str(folder), "subfolder": subfolder}
            index[name] = [library, class_name, {"type_hint": [library, class_name], **source}]
        (folder / "modular_model_index.json").write_text(json.dumps(index))

    def load_pipeline(self, folder, dtype=torch.float32):
        blocks = diffusers.Flux3AutoBlocks()
        blocks.sub_blocks.pop("prompt_upsampler")
        pipeline = blocks.init_pipeline(str(folder))
        pipeline.load_components(dtype={"default": dtype, "vae": torch.float32})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def shrink_controls(self, monkeypatch, shrunk):
        def resize(image, area, stock_resize=Flux3ImageProcessor._resize_if_exceeds_area):
            return stock_resize(image, shrunk(area))

        monkeypatch.setattr(Flux3ImageProcessor, "_resize_if_exceeds_area", staticmethod(resize))

    def generate(self, pipeline, *, guidance_scale, output_type="pil", **options):
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=guidance_scale))
        if output_type == "latent":
            return pipeline(output="latents", **options)
        return pipeline(output="images", output_type=output_type, **options)

    def noised_latents(self, pipeline, frames, noise, level):
        pixels, _ = pipeline.image_processor.preprocess(frames[0])
        encoder = Flux3VaeEncoderStep().init_pipeline()
        encoder.update_components(vae=pipeline.vae)
        (latents,) = encoder(condition_images=[pixels], output="image_cond_latents")
        stock.use_levels(pipeline, level)
        return pipeline.scheduler.scale_noise(latents, pipeline.scheduler.timesteps, noise.squeeze(2))

    def as_pipeline_latents(self, pipeline, latents):
        return latents.squeeze(2)

    def round_trip(self, vae, pixels):
        return super().round_trip(vae, pixels.squeeze(2)).unsqueeze(2)

    def decoded(self, pipeline, latents, options):
        decoder = Flux3DecodeStep().init_pipeline()
        decoder.update_components(vae=pipeline.vae)
        return decoder(latents=latents.squeeze(2), output_type="pt", output="images").unsqueeze(2)


def _save_processor(tokenizer, folder):
    """Save it as the real repo has it, with the chat template in chat_template.json."""
    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor()).save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
