"""FLUX.1 [dev] and [schnell]."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorapod.models.architecture import Architecture, Block, Layer, double_stream_layers, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import FLUX_NAMES
from lorapod.models.spec import Expert, FamilySpec, LatentSpec, Model, PixelCost, SnippetSpec, TextSpec, VaeCost

T5_XXL_WIDTH = 4096


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a FluxTransformer2DModel. What `config` leaves out is that class's default."""
    heads = config.get("num_attention_heads", 24)
    width = heads * config.get("attention_head_dim", 128)
    text_width = config.get("joint_attention_dim", T5_XXL_WIDTH)
    double_depth = config.get("num_layers", 19)
    single_depth = config.get("num_single_layers", 38)
    double = Block(
        layers=double_stream_layers(
            width,
            image_modulation="norm1.linear",
            text_modulation="norm1_context.linear",
            image_mlp="ff",
            text_mlp="ff_context",
        ),
        kept={2: 32, 4: 60.2},
        kept_compiled=24,
        moved=700,
        launches=198,
        launches_compiled=127,
        joint=True,
    )
    single = Block(
        layers=(
            Layer("norm.linear", 3 * width, width, "once"),
            Layer("proj_mlp", 4 * width, width, "both"),
            Layer("proj_out", width, 5 * width, "both"),
            *square_layers("attn", "to_q to_k to_v", width, "both"),
        ),
        kept={2: 30, 4: 44},
        kept_compiled=20,
        moved=670,
        launches=99,
        launches_compiled=47,
        joint=True,
    )
    embedders_and_head = width * (text_width + 5 * width + 1500)
    biases_and_norms = (31 * double_depth + 12 * single_depth) * width
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=8 * width,
        backward_temporaries=9.25 * width,
        forward_temporaries=17.5 * width,
        text_width=text_width,
        blocks=(
            *repeated("transformer_blocks", double, double_depth),
            *repeated("single_transformer_blocks", single, single_depth),
        ),
        other_parameters=embedders_and_head + biases_and_norms,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, in_channels = shapes.of("img_in.weight", "x_embedder.weight")
    (head_width,) = shapes.of(
        "double_blocks.0.img_attn.norm.key_norm.scale",
        "double_blocks.0.img_attn.norm.key_norm.weight",
        "transformer_blocks.0.attn.norm_k.weight",
    )
    return {
        "in_channels": in_channels,
        "num_layers": shapes.depth("double_blocks", "transformer_blocks"),
        "num_single_layers": shapes.depth("single_blocks", "single_transformer_blocks"),
        "num_attention_heads": width // head_width,
        "attention_head_dim": head_width,
        "joint_attention_dim": shapes.of("txt_in.weight", "context_embedder.weight")[1],
        "pooled_projection_dim": shapes.of(
            "vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight"
        )[1],
        "guidance_embeds": shapes.has(
            "guidance_in.in_layer.weight", "time_text_embed.guidance_embedder.linear_1.weight"
        ),
    }


SPEC = FamilySpec(
    name="flux",
    trainer_class="Flux",
    transformer_class="FluxTransformer2DModel",
    latent=LatentSpec(channels=16, spatial=8, temporal=1, patch=2, token_multiple=1),
    side_multiple=32,
    text=TextSpec(
        max_tokens=512,
        fixed_length=True,
        length_multiple=1,
        template_tokens=0,
        weight_bytes=9.771e9,
        linear_bytes=9.261e9,
        quantising_bytes=0.4e9,
        batch_bytes=40e6,
        token_bytes=131_100,
    ),
    vae_cost=VaeCost(weight_bytes=0.168e9, picture=PixelCost(encoding=1290, decoding=1540), clip=None),
    roles={
        "transformer": "transformer",
        "vae": "vae",
        "text_encoder": "text_encoder",
        "text_encoder_2": "text_encoder",
        "tokenizer": "tokenizer",
        "tokenizer_2": "tokenizer",
    },
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="double_blocks.0.img_attn.qkv.bias",
        diffusers_key="single_transformer_blocks.0.proj_mlp.weight",
        last_layers=("norm_out.linear", "proj_out"),
        sizes=_sizes,
        switches=("guidance_embeds",),
        other_models={"distilled_guidance_layer": "Chroma"},
        fused={},
    ),
    lora_names=FLUX_NAMES,
    cached_position_tables=None,
    snippet=SnippetSpec(
        guidance_argument="guidance_scale",
        guidance_offset=0,
        takes_negative_prompt=True,
        control_side_argument=None,
        vae_in_fp32=False,
        pipeline_loads_lokr=False,
        lokr_prefix="transformer",
    ),
    upstream_components=("scheduler",),
)

FLUX_DEV = Model(
    key="flux_dev",
    title="FLUX.1 [dev]",
    purpose="Images, from an older model for which many tools and guides are made.",
    kind="image",
    spec=SPEC,
    arch="flux",
    variant="dev",
    controls=None,
    uses_cfg=False,  # [dev] takes guidance as an input, and [schnell] has none
    needs_training_adapter=False,
    experts=(Expert(),),
    repo="black-forest-labs/FLUX.1-dev",
    subfolder="flux-dev",
    components={
        "transformer": 23.8,
        "vae": 0.17,
        "text_encoder": 0.25,
        "text_encoder_2": 9.5,
        "tokenizer": 0.002,
        "tokenizer_2": 0.003,
    },
    gated=True,
    pipeline_class="FluxPipeline",
    in_channels=64,
    identifying_config={"guidance_embeds": True},
    other_config={},
    base_model_version="flux.1",
    spec_architecture="flux-1-dev",
    licence="FLUX.1 [dev] Non-Commercial License",
    hub_licence={
        "license": "other",
        "license_name": "flux-1-dev-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md",
    },
)

FLUX_SCHNELL = replace(
    FLUX_DEV,
    key="flux_schnell",
    title="FLUX.1 [schnell]",
    purpose="Images in 4 steps, from an older model with less detail than FLUX.1 [dev].",
    variant="schnell",
    needs_training_adapter=True,
    training_adapter_rank=43,  # 0.46 GB
    repo="black-forest-labs/FLUX.1-schnell",
    subfolder="flux-schnell",
    identifying_config={"guidance_embeds": False},
    spec_architecture="flux-1-schnell",
    licence="Apache-2.0",
    hub_licence={"license": "apache-2.0"},
)
