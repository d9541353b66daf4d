"""FLUX.2 [klein] base, with 4B and with 9B parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorapod.models.architecture import Architecture, Block, Layer, Stream, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import FLUX2_NAMES
from lorapod.models.spec import (
    ControlCapping,
    ControlSpec,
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

ENCODER_LAYERS = (9, 18, 27)  # their outputs are joined for each token, and the encoder's later layers are not loaded


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a Flux2Transformer2DModel. What `config` leaves out is that class's default, which is [dev]'s."""
    heads = config.get("num_attention_heads", 48)
    head_width = config.get("attention_head_dim", 128)
    width = heads * head_width
    inner_width = int(width * config.get("mlp_ratio", 3.0))
    text_width = config.get("joint_attention_dim", 15360)
    double_depth = config.get("num_layers", 8)
    single_depth = config.get("num_single_layers", 48)

    def gated_mlp(prefix: str, stream: Stream) -> list[Layer]:
        return [
            Layer(f"{prefix}.linear_in", 2 * inner_width, width, stream),
            Layer(f"{prefix}.linear_out", width, inner_width, stream),
        ]

    double = Block(
        layers=(
            *square_layers("attn", "to_q to_k to_v to_out.0", width, "image"),
            *square_layers("attn", "add_q_proj add_k_proj add_v_proj to_add_out", width, "text"),
            *gated_mlp("ff", "image"),
            *gated_mlp("ff_context", "text"),
        ),
        kept={2: 24.1, 4: 44.2},
        kept_compiled=16,
        moved=700,
        launches=180,
        launches_compiled=100,
        joint=True,
    )
    single = Block(
        layers=(
            Layer("attn.to_qkv_mlp_proj", 3 * width + 2 * inner_width, width, "both"),
            Layer("attn.to_out", width, width + inner_width, "both"),
        ),
        kept={2: 26, 4: 36.1},
        kept_compiled=12,
        moved=610,
        launches=75,
        launches_compiled=30,
        joint=True,
    )
    # All blocks share three modulations, which are outside them and so get no LoRA.
    embedders_modulations_and_head = width * (text_width + 18 * width + 512)
    norms = (4 * double_depth + 2 * single_depth) * head_width
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=4 * inner_width,
        backward_temporaries=10 * width,  # in a compiled block; an eager one needs 6.5
        forward_temporaries=21.75 * width,
        text_width=text_width,
        blocks=(
            *repeated("transformer_blocks", double, double_depth),
            *repeated("single_transformer_blocks", single, single_depth),
        ),
        other_parameters=embedders_modulations_and_head + norms,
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
        "guidance_embeds": shapes.has(
            "guidance_in.in_layer.weight", "time_guidance_embed.guidance_embedder.linear_1.weight"
        ),
    }


SPEC_4B = FamilySpec(
    name="flux2",
    trainer_class="Flux2",
    transformer_class="Flux2Transformer2DModel",
    # The VAE's 2x2 patches count as latents, because its statistics and the stock pipeline's noise are for those.
    latent=LatentSpec(channels=128, spatial=16, temporal=1, patch=1, token_multiple=1),
    side_multiple=32,
    text=TextSpec(
        max_tokens=512,
        fixed_length=True,
        length_multiple=1,
        template_tokens=0,
        weight_bytes=6.229e9,
        linear_bytes=5.450e9,
        quantising_bytes=0.11e9,
        batch_bytes=0,
        token_bytes=208_000,
    ),
    vae_cost=VaeCost(weight_bytes=0.169e9, picture=PixelCost(encoding=1290, decoding=1540), clip=None),
    roles={"transformer": "transformer", "vae": "vae", "text_encoder": "text_encoder", "tokenizer": "tokenizer"},
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="double_stream_modulation_img.lin.weight",
        diffusers_key="double_stream_modulation_img.linear.weight",
        last_layers=("norm_out.linear", "proj_out"),
        sizes=_sizes,
        switches=("guidance_embeds",),
        other_models={},
        fused={},
    ),
    lora_names=FLUX2_NAMES,
    cached_position_tables=None,
    snippet=SnippetSpec(
        guidance_argument="guidance_scale",
        guidance_offset=0,
        takes_negative_prompt=False,
        control_side_argument=None,
        vae_in_fp32=False,
        pipeline_loads_lokr=True,
        lokr_prefix="transformer",
    ),
    upstream_components=None,
)
SPEC_9B = replace(
    SPEC_4B,
    text=replace(
        SPEC_4B.text, weight_bytes=11.664e9, linear_bytes=10.419e9, quantising_bytes=0.21e9, token_bytes=312_500
    ),
)

_SIBLINGS = (
    Sibling(
        title="a distilled FLUX.2 [klein]",
        repos=(
            "black-forest-labs/FLUX.2-klein-4B",
            "black-forest-labs/FLUX.2-klein-9B",
            "black-forest-labs/FLUX.2-klein-9b-kv",
        ),
        config_file="model_index.json",
        values={"is_distilled": True},
        name_pattern=r"^(?!.*base).*flux[-.]2-klein-[49]b",
        fix="Train on the base model of the same size. Its LoRA also loads into the distilled model.",
    ),
    Sibling(
        title="FLUX.2 [dev]",
        repos=("black-forest-labs/FLUX.2-dev",),
        config_file="transformer/config.json",
        values={"num_single_layers": 48, "num_attention_heads": 48},
        fix="Give the weights of a FLUX.2 [klein] base model.",
    ),
)
# The two sizes differ in these values of the transformer's config.
_SIZE_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
_SIZE_9B = {"num_layers": 8, "num_single_layers": 24, "num_attention_heads": 32, "joint_attention_dim": 12288}


def _other_size(title: str, key: str, size: Mapping[str, int]) -> Sibling:
    return Sibling(
        title=title, repos=(), config_file="transformer/config.json", values=size, fix=f"Choose the model {key}."
    )


FLUX2_KLEIN_4B = Model(
    key="flux2_klein_4b",
    title="FLUX.2 [klein] base 4B",
    purpose="Images or edits, from one small model that is cheap to train.",
    kind="image",
    spec=SPEC_4B,
    arch="flux2_klein_4b",
    variant="4b",
    controls=ControlSpec(
        min_count=0,
        max_count=3,
        vae_area=1024**2,
        capping=ControlCapping(lone_canvas=None),
        side_multiple=16,
        vision=None,
        upstream_key="ctrl_img_1",
    ),
    uses_cfg=True,
    needs_training_adapter=False,
    experts=(Expert(),),
    repo="black-forest-labs/FLUX.2-klein-base-4B",
    subfolder="flux2-klein-4b",
    components={"transformer": 7.75, "vae": 0.17, "text_encoder": 8.05, "tokenizer": 0.016},
    gated=False,
    pipeline_class="Flux2KleinPipeline",
    in_channels=128,
    identifying_config={},
    other_config={**_SIZE_4B, "guidance_embeds": False},
    siblings=(*_SIBLINGS, _other_size("FLUX.2 [klein] 9B", "flux2_klein_9b", _SIZE_9B)),
    base_model_version="flux2_klein_4b",
    spec_architecture="Flux.2-klein-4b",
    licence="Apache-2.0",
    hub_licence={"license": "apache-2.0"},
)

FLUX2_KLEIN_9B = replace(
    FLUX2_KLEIN_4B,
    key="flux2_klein_9b",
    title="FLUX.2 [klein] base 9B",
    purpose="Images or edits, with more detail than klein 4B, at about twice the price.",
    spec=SPEC_9B,
    arch="flux2_klein_9b",
    variant="9b",
    repo="black-forest-labs/FLUX.2-klein-base-9B",
    subfolder="flux2-klein-9b",
    components={**FLUX2_KLEIN_4B.components, "transformer": 18.2, "text_encoder": 16.4},
    gated=True,
    other_config={**_SIZE_9B, "guidance_embeds": False},
    siblings=(*_SIBLINGS, _other_size("FLUX.2 [klein] 4B", "flux2_klein_4b", _SIZE_4B)),
    base_model_version="flux2_klein_9b",
    spec_architecture="Flux.2-klein-9b",
    licence="FLUX Non-Commercial License",
    hub_licence={
        "license": "other",
        "license_name": "flux-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.2-klein-base-9B/blob/main/LICENSE.md",
    },
)
