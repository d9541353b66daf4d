"""The VAE that FLUX.2 introduced and FLUX.3 also uses."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lorapod_trainer.families.flux_vae import FluxVae


class Flux2Vae(FluxVae):
    """The VAE methods of a `Family` whose latents are 2x2 patches, normalised by the VAE's batch-norm statistics.

    A patch of 32 channels counts as one latent of 128, ordered (channel, dy, dx).
    """

    def encode_pixels(self, vae: Any, pixels: Tensor) -> Tensor:
        latents = vae.encode(pixels.squeeze(2).to(vae.dtype)).latent_dist.mode().float()
        mean, std = _statistics(vae)
        return ((F.pixel_unshuffle(latents, 2) - mean) / std).unsqueeze(2)

    def decode_latents(self, vae: Any, latents: Tensor) -> Tensor:
        mean, std = _statistics(vae)
        latents = F.pixel_shuffle(latents.squeeze(2) * std + mean, 2)
        return vae.decode(latents.to(vae.dtype)).sample.unsqueeze(2)


def _statistics(vae: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of each channel, shaped to broadcast over a picture's latents."""
    std = (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
    return vae.bn.running_mean.float().view(-1, 1, 1), std.view(-1, 1, 1)
