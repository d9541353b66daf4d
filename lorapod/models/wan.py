"""Wan 2.1, and Wan 2.2 with its two experts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorapod.models.architecture import Architecture, Block, mlp_layers, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import WAN_NAMES
from lorapod.models.spec import (
    Expert,
    FamilySpec,
    LatentSpec,
    Model,
    PixelCost,
    Sibling,
    SnippetSpec,
    Source,
    TextSpec,
    VaeCost,
)


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a WanTransformer3DModel. What `config` leaves out is that class's default."""
    heads = config.get("num_attention_heads", 40)
    width = heads * config.get("attention_head_dim", 128)
    mlp_width = config.get("ffn_dim", 13824)
    text_width = config.get("text_dim", 4096)
    depth = config.get("num_layers", 40)
    block = Block(
        layers=(
            *square_layers("attn1", "to_q to_k to_v to_out.0", width, "image"),
            *square_layers("attn2", "to_q to_out.0", width, "image"),
            *square_layers("attn2", "to_k to_v", width, "text"),
            *mlp_layers("ffn", width, mlp_width, "image"),
        ),
        kept={2: 46.2, 4: 60.4},
        kept_compiled=30,
        moved=1050,
        launches=157,
        launches_compiled=72,
        joint=False,
    )
    embedders_and_head = width * (text_width + 9 * width + 700) + 2**19
    biases_and_norms = depth * (29 * width + mlp_width)
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=2 * mlp_width,
        backward_temporaries=max(2 * mlp_width + 1.25 * width, 8.25 * width),
        forward_temporaries=2 * mlp_width + 9.5 * width,
        text_width=text_width,
        blocks=repeated("blocks", block, depth),
        other_parameters=embedders_and_head + biases_and_norms,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, in_channels, *_ = shapes.of("patch_embedding.weight")
    heads = math.ceil(width / 128)  # no tensor shows this, as the norms span all heads
    sizes = {
        "in_channels": in_channels,
        "num_layers": shapes.depth("blocks"),
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "ffn_dim": shapes.of("blocks.0.ffn.0.weight", "blocks.0.ffn.net.0.proj.weight")[0],
        "text_dim": shapes.of("text_embedding.0.weight", "condition_embedder.text_embedder.linear_1.weight")[1],
    }
    image_norms = ("img_emb.proj.0.weight", "condition_embedder.image_embedder.norm1.weight")
    if shapes.has(*image_norms):
        sizes["image_dim"] = shapes.of(*image_norms)[0]
    return sizes


SPEC = FamilySpec(
    name="wan",
    trainer_class="Wan",
    transformer_class="WanTransformer3DModel",
    latent=LatentSpec(channels=16, spatial=8, temporal=4, patch=2, token_multiple=1),
    side_multiple=16,
    text=TextSpec(
        max_tokens=512,
        fixed_length=True,
        length_multiple=1,
        template_tokens=0,
        weight_bytes=11.362e9,
        linear_bytes=9.261e9,
        quantising_bytes=0.4e9,
        batch_bytes=34e6,
        token_bytes=197_200,
    ),
    vae_cost=VaeCost(
        weight_bytes=0.254e9,
        picture=PixelCost(encoding=1940, decoding=3470),
        clip=PixelCost(encoding=7480, decoding=10_150),
    ),
    roles={
        "transformer": "transformer",
        "transformer_2": "transformer",
        "vae": "vae",
        "text_encoder": "text_encoder",
        "tokenizer": "tokenizer",
    },
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="blocks.0.cross_attn.norm_k.weight",
        diffusers_key="blocks.0.attn2.norm_k.weight",
        last_layers=("proj_out",),
        sizes=_sizes,
        switches=(),
        other_models={
            "vace_blocks": "Wan VACE",
            "audio_injector": "Wan S2V",
            "face_adapter": "Wan Animate",
            "control_adapter": "Wan Fun Camera",
        },
        fused={},
    ),
    lora_names=WAN_NAMES,
    cached_position_tables=None,
    snippet=SnippetSpec(
        guidance_argument="guidance_scale",
        guidance_offset=0,
        takes_negative_prompt=True,
        control_side_argument=None,
        vae_in_fp32=True,
        pipeline_loads_lokr=False,
        lokr_prefix=None,
    ),
    upstream_components=(),
)

_UMT5 = {name: Source("ai-toolkit/umt5_xxl_encoder", name) for name in ("text_encoder", "tokenizer")}

_WAN21_I2V = Sibling(
    title="Wan 2.1 I2V",
    repos=("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers"),
    config_file="transformer/config.json",
    values={"image_dim": 1280},
    fix="lorapod does not support that model. For image-to-video, choose wan22_14b_i2v with its own weights.",
)
_WAN22_5B = Sibling(
    title="Wan 2.2 TI2V 5B",
    repos=("Wan-AI/Wan2.2-TI2V-5B-Diffusers",),
    config_file="transformer/config.json",
    values={"in_channels": 48},
    fix="lorapod does not support that model. Give other weights.",
)
_WAN22_I2V = Sibling(
    title="Wan 2.2 I2V 14B",
    repos=("ai-toolkit/Wan2.2-I2V-A14B-Diffusers-bf16", "Wan-AI/Wan2.2-I2V-A14B-Diffusers"),
    config_file="transformer/config.json",
    values={"in_channels": 36, "image_dim": None},
    fix="Choose the model wan22_14b_i2v.",
)
_TEXT_TO_VIDEO = Sibling(
    title="a text-to-video Wan",
    repos=(),
    config_file="transformer/config.json",
    values={"in_channels": 16},
    fix="Choose a text-to-video model, such as wan22_14b, or give image-to-video weights.",
)

WAN21_1B = Model(
    key="wan21_1b",
    title="Wan 2.1 1.3B",
    purpose="Video from a prompt, with less detail. It is the smallest and cheapest Wan.",
    kind="video",
    spec=SPEC,
    arch="wan21",
    variant="1b",
    controls=None,
    uses_cfg=True,
    needs_training_adapter=False,
    experts=(Expert(),),
    repo="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    subfolder="wan21-1b",
    components={"transformer": 5.7, "vae": 0.5, "text_encoder": 11.4, "tokenizer": 0.02},
    gated=False,
    borrowed=_UMT5,
    bf16_copies={"text_encoder": _UMT5["text_encoder"]},
    pipeline_class="WanPipeline",
    in_channels=16,
    identifying_config={"num_layers": 30},
    other_config={"num_attention_heads": 12, "ffn_dim": 8960},
    siblings=(_WAN21_I2V, _WAN22_5B, _WAN22_I2V),
    base_model_version="wan_2.1",
    spec_architecture="wan-2_1-text2video-1_3b",
    licence="Apache-2.0",
    hub_licence={"license": "apache-2.0"},
)

WAN21_14B = replace(
    WAN21_1B,
    key="wan21_14b",
    title="Wan 2.1 14B",
    purpose="Video from a prompt. It is older than Wan 2.2, and gives one LoRA file.",
    variant="14b",
    repo="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    subfolder="wan21-14b",
    components={**WAN21_1B.components, "transformer": 57.2},
    identifying_config={"num_layers": 40},
    other_config={},
    spec_architecture="wan-2_1-text2video-14b",
)

WAN22_14B = replace(
    WAN21_14B,
    key="wan22_14b",
    title="Wan 2.2 14B",
    purpose="Video from a prompt: a look from photos, or a motion from clips.",
    arch="wan22_14b",
    variant="t2v",
    experts=(Expert("transformer", "high_noise", (0.875, 1.0)), Expert("transformer_2", "low_noise", (0.0, 0.875))),
    repo="ai-toolkit/Wan2.2-T2V-A14B-Diffusers-bf16",
    subfolder="wan22-14b",
    components={"transformer": 28.6, "transformer_2": 28.6, "vae": 0.25, "text_encoder": 11.4, "tokenizer": 0.02},
    mirrors=("Wan-AI/Wan2.2-T2V-A14B-Diffusers",),
    borrowed={**_UMT5, "vae": Source("ai-toolkit/wan2.1-vae", "")},
    bf16_copies={},
    recovery=("uint4", "wan22_14b_t2i_torchao_uint4.safetensors"),
    identifying_config={},
    base_model_version="wan_2.2_14b",
    spec_architecture="wan-2_2-text2video-14b",
)

WAN22_14B_I2V = replace(
    WAN22_14B,
    key="wan22_14b_i2v",
    title="Wan 2.2 I2V 14B",
    purpose="Video that starts from a picture: a motion or an effect, from clips only.",
    arch="wan22_14b_i2v",
    variant="i2v",
    experts=(Expert("transformer", "high_noise", (0.9, 1.0)), Expert("transformer_2", "low_noise", (0.0, 0.9))),
    starts_from_picture=True,
    repo=_WAN22_I2V.repos[0],
    subfolder="wan22-14b-i2v",
    mirrors=_WAN22_I2V.repos[1:],
    recovery=("uint4", "wan22_14b_i2v_torchao_uint4.safetensors"),
    pipeline_class="WanImageToVideoPipeline",
    in_channels=36,  # 16 noisy, 4 of the mask and 16 of the start clip
    other_config={"in_channels": 36},
    siblings=(_WAN21_I2V, _WAN22_5B, _TEXT_TO_VIDEO),
    spec_architecture="wan-2_2-image2video-14b",
)
