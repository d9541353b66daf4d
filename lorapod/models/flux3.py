"""FLUX.3 [klein] base."""

from collections.abc import Mapping
from typing import Any

from lorapod.models.architecture import Architecture, Block, Layer, Stream, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import FLUX3_NAMES
from lorapod.models.spec import (
    Canvas,
    ControlCapping,
    ControlSpec,
    Expert,
    FamilySpec,
    LatentSpec,
    Model,
    ModularSnippetSpec,
    PixelCost,
    Sibling,
    TextSpec,
    VaeCost,
)


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a Flux3Transformer2DModel. What `config` leaves out is that class's default.

    The target, the controls and the text first pass through blocks of their own, and then through joint ones.
    """
    heads = config.get("num_attention_heads", 24)
    width = heads * config.get("attention_head_dim", 128)
    mlp_width = int(width * config.get("mlp_ratio", 3.0))
    text_width = config.get("joint_attention_dim", 20480)
    separate_depth = config.get("num_layers", 5)
    joint_depth = config.get("num_single_layers", 28)

    def layers(stream: Stream) -> tuple[Layer, ...]:
        return (
            *square_layers("attn", "to_q to_k to_v to_out.0", width, stream),
            Layer("ff.linear_in", 2 * mlp_width, width, stream),
            Layer("ff.linear_out", width, mlp_width, stream),
        )

    def separate(stream: Stream) -> Block:
        return Block(
            layers=layers(stream),
            kept={2: 24, 4: 32},
            kept_compiled=10,
            moved=650,
            launches=97,
            launches_compiled=48,
            joint=False,
        )

    joint = Block(
        layers=layers("both"),
        kept={2: 26, 4: 36},
        kept_compiled=10,
        moved=670,
        launches=108,
        launches_compiled=52,
        joint=True,
    )
    embedders_and_head = width * (text_width + 21 * width + 640)
    norms = (3 * separate_depth + joint_depth) * 4 * width // heads
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=4 * mlp_width,
        backward_temporaries=11 * width,
        forward_temporaries=22 * width,
        text_width=text_width,
        blocks=(
            *repeated("mode_blocks.image", separate("target"), separate_depth),
            *repeated("mode_blocks.image_cond", separate("controls"), separate_depth),
            *repeated("txt_mode_blocks", separate("text"), separate_depth),
            *repeated("single_transformer_blocks", joint, joint_depth),
        ),
        other_parameters=embedders_and_head + norms,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, in_channels = shapes.of("emb_in.image.weight", "x_embedders.image.weight")
    (head_width,) = shapes.of(
        "single_blocks.0.norm.key_norm.scale",
        "single_blocks.0.norm.key_norm.weight",
        "single_transformer_blocks.0.attn.norm_k.weight",
    )
    return {
        "in_channels": in_channels,
        "cond_in_channels": shapes.of("emb_in.image_cond.weight", "x_embedders.image_cond.weight")[1],
        "num_layers": shapes.depth("txt_mode_blocks"),
        "num_single_layers": shapes.depth("single_blocks", "single_transformer_blocks"),
        "num_attention_heads": width // head_width,
        "attention_head_dim": head_width,
        "joint_attention_dim": shapes.of("txt_in.weight", "context_embedder.weight")[1],
        "flow_map": shapes.has("ref_time_in.in_layer.weight", "target_timestep_embedder.linear_1.weight"),
    }


SPEC = FamilySpec(
    name="flux3",
    trainer_class="Flux3",
    transformer_class="Flux3Transformer2DModel",
    latent=LatentSpec(channels=128, spatial=16, temporal=1, patch=1, token_multiple=1),
    side_multiple=16,
    text=TextSpec(
        max_tokens=8192,
        fixed_length=False,
        length_multiple=80,
        template_tokens=0,
        weight_bytes=8.876e9,
        linear_bytes=8.088e9,
        quantising_bytes=0.4e9,
        batch_bytes=0,
        token_bytes=262_000,
    ),
    # These are for fp32, in which this VAE runs whatever the job's dtype.
    vae_cost=VaeCost(weight_bytes=0.337e9, picture=PixelCost(encoding=2580, decoding=3080), clip=None),
    roles={"transformer": "transformer", "vae": "vae", "text_encoder": "text_encoder_with_processor"},
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="content_mode_blocks.image.0.attn_out.weight",
        diffusers_key="mode_blocks.image.0.attn.to_out.0.weight",
        last_layers=("norm_out.linear", "proj_out"),
        sizes=_sizes,
        switches=("flow_map",),
        other_models={},
        fused={"qkv": ("q_proj", "k_proj", "v_proj")},
    ),
    lora_names=FLUX3_NAMES,
    cached_position_tables=None,
    snippet=ModularSnippetSpec(
        guidance_argument="guidance_scale",
        guidance_offset=0,
        takes_negative_prompt=True,
        control_side_argument=None,
        vae_in_fp32=True,
        pipeline_loads_lokr=False,
        lokr_prefix=None,
        blocks_class="Flux3AutoBlocks",
        prompt_rewriter="prompt_upsampler",
    ),
    upstream_components=None,
)

_REPO = "black-forest-labs/flux-3-image-klein-base"

FLUX3_KLEIN = Model(
    key="flux3_klein",
    title="FLUX.3 [klein] base",
    purpose="Images or edits, from a small model that needs long captions and prompts.",
    kind="image",
    spec=SPEC,
    arch="flux3",
    variant="base",
    controls=ControlSpec(
        min_count=0,
        max_count=3,
        vae_area=1024**2,
        # The stock pipeline allows a lone control four times this area, which is 16,384 tokens.
        capping=ControlCapping(lone_canvas=Canvas(area=1024**2, min_side=64, max_side=4096)),
        side_multiple=16,
        vision=None,
        upstream_key="ctrl_img_1",
    ),
    matches_target_by_default=True,
    uses_cfg=True,
    needs_training_adapter=False,
    experts=(Expert(),),
    repo=_REPO,
    subfolder="flux3-klein",
    components={"transformer": 11.1, "vae": 0.34, "text_encoder": 8.9},
    gated=True,
    pipeline_class="Flux3ModularPipeline",
    in_channels=128,
    identifying_config={},
    other_config={},
    siblings=(
        Sibling(
            title="the distilled FLUX.3 [klein]",
            repos=("black-forest-labs/flux-3-image-klein",),
            config_file="transformer/config.json",
            values={"flow_map": True},
            fix=f"Train on {_REPO}, whose LoRAs also load on the distilled model.",
        ),
    ),
    base_model_version="flux3",
    spec_architecture="flux-3-image-klein",
    licence="FLUX Kommunity License",
    hub_licence={
        "license": "other",
        "license_name": "flux-kommunity-license",
        "license_link": f"https://huggingface.co/{_REPO}/blob/main/LICENSE.md",
    },
)
