"""Krea 2 Raw, whose LoRAs are used on Krea 2 Turbo."""

import math
from collections.abc import Mapping
from typing import Any

from lorapod.models.architecture import Architecture, Block, Layer, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import KREA2_NAMES
from lorapod.models.spec import (
    Distilled,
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
    """Describe a Krea2Transformer2DModel. What `config` leaves out is that class's default."""
    heads = config.get("num_attention_heads", 48)
    head_width = config.get("attention_head_dim", 128)
    width = heads * head_width
    key_width = config.get("num_key_value_heads", 12) * head_width
    inner_width = config.get("intermediate_size", 16384)
    depth = config.get("num_layers", 28)
    block = Block(
        layers=(
            *square_layers("attn", "to_q to_gate to_out.0", width, "both"),
            Layer("attn.to_k", key_width, width, "both"),
            Layer("attn.to_v", key_width, width, "both"),
            Layer("ff.gate", inner_width, width, "both"),
            Layer("ff.up", inner_width, width, "both"),
            Layer("ff.down", width, inner_width, "both"),
        ),
        kept={2: 29.1, 4: 50.1},
        kept_compiled=20,
        moved=735,
        launches=148,
        launches_compiled=73,
        joint=True,
    )
    layer_width = config.get("text_hidden_dim", 2560)  # of each of the text encoder's layers
    fusion_depth = config.get("num_layerwise_text_blocks", 2) + config.get("num_refiner_text_blocks", 2)
    fusion = fusion_depth * layer_width * (5 * layer_width + 3 * config.get("text_intermediate_size", 6912) + 8)
    embedders_and_head = width * (layer_width + 8 * width + 420)
    tables_and_norms = depth * 11 * width
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=4 * inner_width,
        backward_temporaries=2 * inner_width + 3.5 * width,
        forward_temporaries=3 * inner_width + 5 * width,
        text_width=config.get("num_text_layers", 12) * layer_width,
        blocks=repeated("transformer_blocks", block, depth),
        other_parameters=fusion + embedders_and_head + tables_and_norms,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, in_channels = shapes.of("first.weight", "img_in.weight")
    (head_width,) = shapes.of("blocks.0.attn.qknorm.knorm.scale", "transformer_blocks.0.attn.norm_k.weight")
    key_width, _ = shapes.of("blocks.0.attn.wk.weight", "transformer_blocks.0.attn.to_k.weight")
    return {
        "in_channels": in_channels,
        "num_layers": shapes.depth("blocks", "transformer_blocks"),
        "num_attention_heads": width // head_width,
        "num_key_value_heads": key_width // head_width,
        "attention_head_dim": head_width,
        "intermediate_size": shapes.of("blocks.0.mlp.up.weight", "transformer_blocks.0.ff.up.weight")[0],
        "num_layerwise_text_blocks": shapes.depth("txtfusion.layerwise_blocks", "text_fusion.layerwise_blocks"),
        "num_refiner_text_blocks": shapes.depth("txtfusion.refiner_blocks", "text_fusion.refiner_blocks"),
    }


SPEC = FamilySpec(
    name="krea2",
    trainer_class="Krea2",
    transformer_class="Krea2Transformer2DModel",
    latent=LatentSpec(channels=16, spatial=8, temporal=4, patch=2, token_multiple=1),
    side_multiple=16,
    text=TextSpec(
        max_tokens=512,
        fixed_length=False,
        length_multiple=1,
        template_tokens=34,
        weight_bytes=8.876e9,
        linear_bytes=8.088e9,
        quantising_bytes=0.1e9,
        batch_bytes=0.2e9,  # prompts are encoded one by one, at their full length
        token_bytes=61_440,
    ),
    vae_cost=VaeCost(weight_bytes=0.254e9, picture=PixelCost(encoding=1940, decoding=3470), clip=None),
    roles={"transformer": "transformer", "vae": "vae", "text_encoder": "text_encoder", "tokenizer": "tokenizer"},
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="txtfusion.projector.weight",
        diffusers_key="text_fusion.projector.weight",
        last_layers=("final_layer.linear",),
        sizes=_sizes,
        switches=(),
        other_models={},
        fused={},
    ),
    lora_names=KREA2_NAMES,
    cached_position_tables=None,
    snippet=SnippetSpec(
        guidance_argument="guidance_scale",
        guidance_offset=-1,
        takes_negative_prompt=True,
        control_side_argument=None,
        vae_in_fp32=False,
        pipeline_loads_lokr=False,
        lokr_prefix="transformer",
    ),
    upstream_components=None,
)

_TURBO = Distilled(
    title="Krea 2 Turbo",
    repo="krea/Krea-2-Turbo",
    subfolder="krea2-turbo",
    gigabytes=26.3,
    gated=True,
    steps=8,
    guidance=1,
    shift=math.exp(1.15),
)

KREA2 = Model(
    key="krea2",
    title="Krea 2 Raw",
    purpose="Images, above all styles. Its LoRA is used on Krea 2 Turbo, in 8 steps.",
    kind="image",
    spec=SPEC,
    arch="krea2",
    variant="raw",
    controls=None,
    uses_cfg=True,
    needs_training_adapter=False,
    experts=(Expert(),),
    repo="krea/Krea-2-Raw",
    subfolder="krea2",
    components={"transformer": 26.3, "vae": 0.51, "text_encoder": 8.9, "tokenizer": 0.012},
    gated=True,
    distilled=_TURBO,
    pipeline_class="Krea2Pipeline",
    in_channels=64,
    identifying_config={},
    other_config={},
    siblings=(
        Sibling(
            title=_TURBO.title,
            repos=(_TURBO.repo,),
            config_file="model_index.json",
            values={"is_distilled": True},
            name_pattern="turbo",
            fix="Train on Krea 2 Raw, whose LoRAs work on Turbo. To preview on these weights, give them as "
            "model.distilled_name_or_path.",
        ),
    ),
    base_model_version="krea2",
    spec_architecture="Krea-2",
    licence="Krea 2 Community License",
    hub_licence={
        "license": "other",
        "license_name": "krea-2-community-license",
        "license_link": "https://huggingface.co/krea/Krea-2-Raw/blob/main/LICENSE.pdf",
    },
)
