import diffusers
import torch

from lorapod_trainer.families.flux_vae import FluxVae


def test_fluxs_vae_decodes_in_tiles_of_256_pixels():
    """The two attributes are plain ones, so under other names they would be set and never read."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=[2] * 4, norm_num_groups=1, sample_size=1024, **blocks)
    sides = []
    vae.decoder.register_forward_pre_hook(lambda module, inputs: sides.append(max(inputs[0].shape[2:])))
    FluxVae().tile(vae)
    with torch.no_grad():
        assert vae.decode(torch.zeros(1, 4, 4, 64)).sample.shape == (1, 3, 32, 512)
    assert max(sides) == 32
