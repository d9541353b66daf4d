import diffusers

from tests.support.families.base import BaseReference, prepare_latents_of
from tests.support.tiny_flux import build_flux, character_tokenizer


class Reference(BaseReference):
    stem = r"transformer\.(single_)?transformer_blocks\.\d+\.[\w.]+"
    counts = {"flux_dev": (11_901_408_320, 494, 85_917_696), "flux_schnell": (11_891_178_560, 494, 85_917_696)}

    def build(self, folder, blocks):
        build_flux(folder, **self.model.identifying_config, num_layers=blocks, num_single_layers=blocks)

    def shorten_prompts(self, folder):
        character_tokenizer(max_tokens=32).save_pretrained(folder / "tokenizer_2")

    def noised_latents(self, pipeline, frames, noise, level):
        return prepare_latents_of(diffusers.FluxImg2ImgPipeline, pipeline, frames, noise, level)[0]

    def as_pipeline_latents(self, pipeline, latents):
        return pipeline._pack_latents(latents, 1, 16, *latents.shape[-2:])

    def round_trip(self, vae, pixels):
        return super().round_trip(vae, pixels.squeeze(2)).unsqueeze(2)
