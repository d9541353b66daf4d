"""Qwen-Image-2.1. It shares only its name with the other Qwen-Image models."""

from collections.abc import Mapping
from typing import Any

from lorapod.models.architecture import Architecture, Block, Layer, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import QWEN21_NAMES
from lorapod.models.spec import (
    ControlSpec,
    ControlVision,
    Expert,
    FamilySpec,
    LatentSpec,
    Model,
    PixelCost,
    Sibling,
    SnippetSpec,
    TextSpec,
    VaeCost,
)


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a QwenImage21Transformer2DModel. What `config` leaves out is that class's default."""
    heads = config.get("num_attention_heads", 32)
    head_width = config.get("attention_head_dim", 128)
    width = heads * head_width
    inner_width = width * config.get("mlp_ratio", 3)
    text_width = config.get("context_in_dim", 4096)
    depth = config.get("num_layers", 32)
    block = Block(
        layers=(
            *square_layers("attn", "to_q to_k to_v to_out.0", width, "both"),
            Layer("img_mlp.proj", inner_width, width, "both"),
            Layer("img_mlp.out", width, inner_width, "both"),
            Layer("img_mlp.gate_layer", inner_width, width, "both"),
        ),
        kept={2: 38.5, 4: 61},
        kept_compiled=20.5,
        moved=660,
        launches=169,
        launches_compiled=66,
        joint=True,
    )
    embedders_and_head = width * (text_width + 7 * width + 384) + text_width
    norms = depth * 2 * head_width
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=4 * inner_width,
        backward_temporaries=6.25 * width,
        forward_temporaries=17.5 * width,
        text_width=text_width,
        blocks=repeated("transformer_blocks", block, depth),
        other_parameters=embedders_and_head + norms,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, in_channels = shapes.of("img_in.weight")
    (head_width,) = shapes.of("transformer_blocks.0.attn.norm_k.weight")
    return {
        "in_channels": in_channels,
        "num_layers": shapes.depth("transformer_blocks"),
        "num_attention_heads": width // head_width,
        "attention_head_dim": head_width,
        "mlp_ratio": shapes.of("transformer_blocks.0.img_mlp.out.weight")[1] // width,
    }


SPEC = FamilySpec(
    name="qwen21",
    trainer_class="Qwen21",
    transformer_class="QwenImage21Transformer2DModel",
    latent=LatentSpec(channels=64, spatial=16, temporal=1, patch=1, token_multiple=1),
    side_multiple=32,
    text=TextSpec(
        max_tokens=8191,  # the stock pipeline never truncates, but has no positions for a longer text
        fixed_length=False,
        length_multiple=1,
        template_tokens=14,
        weight_bytes=16.29e9,  # without the output head, which is not loaded
        linear_bytes=15.03e9,
        quantising_bytes=0.5e9,
        batch_bytes=0,
        token_bytes=152_000,
    ),
    vae_cost=VaeCost(weight_bytes=0.676e9, picture=PixelCost(encoding=2140, decoding=6440), clip=None),
    roles={"transformer": "transformer", "vae": "vae", "text_encoder": "text_encoder", "processor": "processor"},
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="transformer_blocks.0.img_mlp.gate_up.weight",
        diffusers_key="transformer_blocks.0.img_mlp.gate_layer.weight",
        last_layers=("norm_out.linear", "proj_out"),
        sizes=_sizes,
        switches=(),
        other_models={},
        fused={},
    ),
    lora_names=QWEN21_NAMES,
    cached_position_tables=None,
    snippet=SnippetSpec(
        guidance_argument="true_cfg_scale",
        guidance_offset=0,
        takes_negative_prompt=True,
        control_side_argument="output_resolution",
        vae_in_fp32=False,
        pipeline_loads_lokr=False,
        lokr_prefix="transformer",
    ),
    upstream_components=None,
)

QWEN_IMAGE_21 = Model(
    key="qwen_image_21",
    title="Qwen-Image-2.1",
    purpose="Images or edits, from a model of a third of Qwen-Image's size.",
    kind="image",
    spec=SPEC,
    arch="qwen_image_2",
    variant="2.1",
    controls=ControlSpec(
        min_count=0,
        max_count=3,
        vae_area=1024**2,
        side_multiple=32,
        capping=None,
        vision=ControlVision(area=None, token_side=32),
        upstream_key="ctrl_img_1",
    ),
    uses_cfg=True,  # it is meant to be sampled at a scale of 1, but takes a higher one
    needs_training_adapter=False,
    experts=(Expert(),),
    preview_multiple=32,
    matches_target_by_default=True,
    repo="Qwen/Qwen-Image-2.1",
    subfolder="qwen-image-21",
    components={"transformer": 14.2, "vae": 1.35, "text_encoder": 17.5, "processor": 0.02},
    gated=False,
    repacks=("Comfy-Org/Qwen-Image-2.1",),
    pipeline_class="QwenImage21Pipeline",
    in_channels=64,
    identifying_config={},
    other_config={},
    siblings=(
        Sibling(
            title="Qwen-Image-2.1-Turbo",
            repos=("Qwen/Qwen-Image-2.1-Turbo",),
            config_file="model_index.json",
            values={"sample_sigmas": [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]},
            name_pattern="turbo",
            fix="Train on Qwen/Qwen-Image-2.1, because training would undo Turbo's distillation.",
        ),
    ),
    base_model_version="qwen_image_2",
    spec_architecture="Qwen-Image-2.1",
    licence="Qwen Research License",
    hub_licence={
        "license": "other",
        "license_name": "qwen-research",
        "license_link": "https://huggingface.co/Qwen/Qwen-Image-2.1/blob/main/LICENSE",
    },
)
