"""Qwen-Image, Qwen-Image-Edit and Qwen-Image-Edit-2509."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorapod.models.architecture import Architecture, Block, double_stream_layers, repeated
from lorapod.models.spec import (
    ControlSpec,
    ControlVision,
    Expert,
    FamilySpec,
    LatentSpec,
    Model,
    PixelCost,
    SnippetSpec,
    TextSpec,
    VaeCost,
)


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a QwenImageTransformer2DModel. What `config` leaves out is that class's default."""
    heads = config.get("num_attention_heads", 24)
    width = heads * config.get("attention_head_dim", 128)
    text_width = config.get("joint_attention_dim", 3584)
    depth = config.get("num_layers", 60)
    block = Block(
        layers=double_stream_layers(
            width, image_modulation="img_mod.1", text_modulation="txt_mod.1", image_mlp="img_mlp", text_mlp="txt_mlp"
        ),
        kept={2: 38, 4: 60.2},
        kept_compiled=24,
        moved=570,
        launches=278,
        launches_compiled=131,
        joint=True,
    )
    embedders_and_head = width * (text_width + 3 * width + 400) + 2**20
    biases_and_norms = depth * 31 * width
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=8 * width,
        backward_temporaries=9.25 * width,
        forward_temporaries=17.5 * width,
        text_width=text_width,
        blocks=repeated("transformer_blocks", block, depth),
        other_parameters=embedders_and_head + biases_and_norms,
    )


SPEC = FamilySpec(
    name="qwen",
    trainer_class="Qwen",
    transformer_class="QwenImageTransformer2DModel",
    latent=LatentSpec(channels=16, spatial=8, temporal=4, patch=2),
    side_multiple=32,
    text=TextSpec(
        max_tokens=1024,
        fixed_length=False,
        template_tokens=64,
        weight_bytes=16.585e9,
        linear_bytes=15.489e9,
        quantising_bytes=4.5e9,  # for the output head
        batch_bytes=0,
        token_bytes=146_000,
    ),
    vae_cost=VaeCost(weight_bytes=0.254e9, picture=PixelCost(encoding=1940, decoding=3470), clip=None),
    roles={
        "transformer": "transformer",
        "vae": "vae",
        "text_encoder": "text_encoder",
        "tokenizer": "tokenizer",
        "processor": "processor",
    },
    architecture=_architecture,
    cached_position_tables=128,
    snippet=SnippetSpec(
        guidance_argument="true_cfg_scale",
        guidance_offset=0,
        vae_in_fp32=False,
        pipeline_loads_lokr=False,
        lokr_prefix="diffusion_model",
    ),
    upstream_components=(),
)

QWEN_IMAGE = Model(
    key="qwen_image",
    title="Qwen-Image",
    purpose="Images of a person, an object or a style. It is good at text in images.",
    kind="image",
    spec=SPEC,
    arch="qwen_image",
    variant="image",
    controls=None,
    uses_cfg=True,
    needs_training_adapter=False,
    experts=(Expert(),),
    repo="Qwen/Qwen-Image",
    subfolder="qwen-image",
    components={"transformer": 40.9, "vae": 0.25, "text_encoder": 16.6, "tokenizer": 0.005},
    gated=False,
    recovery=("uint3", "qwen_image_torchao_uint3.safetensors"),
    pipeline_class="QwenImagePipeline",
    in_channels=64,
    identifying_config={},
    other_config={},
    base_model_version="qwen_image",
    spec_architecture="Qwen-Image",
    licence="Apache-2.0",
    hub_licence={"license": "apache-2.0"},
)

QWEN_IMAGE_EDIT = replace(
    QWEN_IMAGE,
    key="qwen_image_edit",
    title="Qwen-Image-Edit",
    purpose="An image edit, learned from pairs of 'before' and 'after' images.",
    kind="edit",
    arch="qwen_image_edit",
    variant="edit",
    controls=ControlSpec(
        min_count=1,
        max_count=1,
        vae_area=None,
        side_multiple=32,
        vision=ControlVision(area=1024**2, token_side=28),
        upstream_key="ctrl_img",
    ),
    repo="Qwen/Qwen-Image-Edit",
    subfolder="qwen-image-edit",
    components={**QWEN_IMAGE.components, "processor": 0.02},
    recovery=("uint3", "qwen_image_edit_torchao_uint3.safetensors"),
    pipeline_class="QwenImageEditPipeline",
    spec_architecture="Qwen-Image-Edit",
)

QWEN_IMAGE_EDIT_2509 = replace(
    QWEN_IMAGE_EDIT,
    key="qwen_image_edit_2509",
    title="Qwen-Image-Edit-2509",
    purpose="An image edit, learned from up to three 'before' images for each 'after' image.",
    arch="qwen_image_edit_plus",
    variant="2509",
    controls=ControlSpec(
        min_count=1,
        max_count=3,
        vae_area=1024**2,
        side_multiple=32,
        vision=ControlVision(area=384**2, token_side=28),
        upstream_key="ctrl_img_1",
    ),
    repo="Qwen/Qwen-Image-Edit-2509",
    subfolder="qwen-image-edit-2509",
    recovery=("uint3", "qwen_image_edit_2509_torchao_uint3.safetensors"),
    pipeline_class="QwenImageEditPlusPipeline",
    spec_architecture="Qwen-Image-Edit-Plus",
)
