"""The VAE that FLUX.1 introduced and Z-Image also uses."""

from typing import Any

from torch import Tensor

_TILE_PIXELS = 256
_PIXELS_PER_LATENT = 8


class FluxVae:
    """The VAE methods of a `Family` whose VAE takes pictures, and has one shift and one scale for all channels."""

    def encode_pixels(self, vae: Any, pixels: Tensor) -> Tensor:
        latents = vae.encode(pixels.squeeze(2)).latent_dist.mode().float().unsqueeze(2)
        return (latents - vae.config.shift_factor) * vae.config.scaling_factor

    def decode_latents(self, vae: Any, latents: Tensor) -> Tensor:
        latents = latents.squeeze(2) / vae.config.scaling_factor + vae.config.shift_factor
        return vae.decode(latents.to(vae.dtype)).sample.unsqueeze(2)

    def tile(self, vae: Any) -> None:
        vae.tile_sample_min_size = _TILE_PIXELS
        vae.tile_latent_min_size = _TILE_PIXELS // _PIXELS_PER_LATENT
        vae.enable_tiling()
