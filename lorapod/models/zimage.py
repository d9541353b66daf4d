"""Z-Image-Turbo and Z-Image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorapod.models import flux
from lorapod.models.architecture import Architecture, Block, Layer, repeated, square_layers
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import ZIMAGE_NAMES
from lorapod.models.spec import Expert, FamilySpec, LatentSpec, Model, Sibling, SnippetSpec, TextSpec

_TIME_WIDTH = 256  # of the time embedding, unless the transformer is narrower
_TIME_MLP_WIDTH = 1024
_TURBO_REPO = "Tongyi-MAI/Z-Image-Turbo"
_BASE_REPO = "Tongyi-MAI/Z-Image"
# The two transformers have the same config. Only the shift in this file tells their folders apart.
_SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
TURBO_SHIFT = 3.0
BASE_SHIFT = 6.0


def _architecture(config: Mapping[str, Any]) -> Architecture:
    """Describe a ZImageTransformer2DModel. What `config` leaves out is that class's default."""
    width = config.get("dim", 3840)
    inner_width = int(width / 3 * 8)
    time_width = min(width, _TIME_WIDTH)
    text_width = config.get("cap_feat_dim", 2560)
    depth = config.get("n_layers", 30)
    refiner_depth = config.get("n_refiner_layers", 2)
    modulation = Layer("adaLN_modulation.0", 4 * width, time_width, "once")
    block = Block(
        layers=(
            *square_layers("attention", "to_q to_k to_v to_out.0", width, "both"),
            Layer("feed_forward.w1", inner_width, width, "both"),
            Layer("feed_forward.w2", width, inner_width, "both"),
            Layer("feed_forward.w3", inner_width, width, "both"),
            modulation,
        ),
        kept={2: 53.4, 4: 74.8},
        kept_compiled=22,
        moved=420,  # with one kernel for each norm, as on a GPU
        launches=133,
        launches_compiled=65,
        joint=True,
    )
    # The image and the text each pass through refiner blocks first. These get no LoRA, and the text's no modulation.
    refiners = refiner_depth * (2 * block.size - modulation.size)
    embedders_and_head = width * (text_width + time_width + 140) + (_TIME_WIDTH + time_width + 2) * _TIME_MLP_WIDTH
    biases_and_norms = (depth + 2 * refiner_depth) * 9 * width
    return Architecture(
        width=width,
        heads=config.get("n_heads", 30),
        kept_in_mlp=3 * inner_width,
        backward_temporaries=10.75 * width,
        forward_temporaries=15.5 * width,
        text_width=text_width,
        blocks=repeated("layers", block, depth),
        other_parameters=refiners + embedders_and_head + biases_and_norms,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    _, width = shapes.of("cap_pad_token")  # Lumina 2 has the same blocks, but not this
    (head_width,) = shapes.of("layers.0.attention.k_norm.weight", "layers.0.attention.norm_k.weight")
    return {
        "in_channels": shapes.of("x_embedder.weight", "all_x_embedder.2-1.weight")[1] // 4,
        "dim": width,
        "n_layers": shapes.depth("layers"),
        "n_refiner_layers": shapes.depth("noise_refiner"),
        "n_heads": width // head_width,
        "n_kv_heads": width // head_width,
        "cap_feat_dim": shapes.of("cap_embedder.1.weight")[1],
    }


SPEC = FamilySpec(
    name="zimage",
    trainer_class="ZImage",
    transformer_class="ZImageTransformer2DModel",
    latent=LatentSpec(channels=16, spatial=8, temporal=1, patch=2, token_multiple=32),
    side_multiple=16,
    text=TextSpec(
        max_tokens=512,
        fixed_length=False,
        length_multiple=1,
        template_tokens=512,  # none of the template is dropped, but the encoder also reads this much padding
        weight_bytes=8.045e9,
        linear_bytes=7.266e9,
        quantising_bytes=0.25e9,
        batch_bytes=0,
        token_bytes=80_000,
    ),
    vae_cost=flux.SPEC.vae_cost,
    roles={"transformer": "transformer", "vae": "vae", "text_encoder": "text_encoder", "tokenizer": "tokenizer"},
    architecture=_architecture,
    file_layout=FileLayout(
        native_key="noise_refiner.0.attention.qkv.weight",
        diffusers_key="noise_refiner.0.attention.to_q.weight",
        last_layers=("all_final_layer.2-1.linear",),
        sizes=_sizes,
        switches=(),
        other_models={"siglip_embedder": "Z-Image-Omni"},
        fused={},
    ),
    lora_names=ZIMAGE_NAMES,
    cached_position_tables=None,
    snippet=SnippetSpec(
        guidance_argument="guidance_scale",
        guidance_offset=-1,
        takes_negative_prompt=True,
        control_side_argument=None,
        vae_in_fp32=False,
        pipeline_loads_lokr=True,
        lokr_prefix="diffusion_model",
    ),
    upstream_components=(),
)

_OMNI = Sibling(
    title="Z-Image-Omni",
    repos=(),
    config_file="model_index.json",
    values={"_class_name": "ZImageOmniPipeline"},
    fix="lorapod does not support it. Give weights of Z-Image or Z-Image-Turbo.",
)

ZIMAGE = Model(
    key="zimage",
    title="Z-Image",
    purpose="Images with more variety than Z-Image-Turbo gives. It generates slower.",
    kind="image",
    spec=SPEC,
    arch="zimage",
    variant="base",
    controls=None,
    uses_cfg=True,
    needs_training_adapter=False,
    experts=(Expert(),),
    repo=_BASE_REPO,
    subfolder="zimage",
    components={"transformer": 12.3, "vae": 0.17, "text_encoder": 8.05, "tokenizer": 0.016},
    gated=False,
    pipeline_class="ZImagePipeline",
    in_channels=16,
    identifying_config={},
    other_config={"axes_lens": [1536, 512, 512]},
    siblings=(
        Sibling(
            title="Z-Image-Turbo",
            repos=(_TURBO_REPO,),
            config_file=_SCHEDULER_CONFIG,
            values={"shift": TURBO_SHIFT},
            name_pattern=r"(?<!de)(?<!de[-_])turbo",
            fix=(
                "Choose the model zimage_turbo. If these weights are not distilled, set shift to "
                f"{BASE_SHIFT} in their {_SCHEDULER_CONFIG}."
            ),
        ),
        _OMNI,
    ),
    base_model_version="zimage",
    spec_architecture="Z-Image",
    licence="Apache-2.0",
    hub_licence={"license": "apache-2.0"},
)

ZIMAGE_TURBO = replace(
    ZIMAGE,
    key="zimage_turbo",
    title="Z-Image-Turbo",
    purpose="Realistic images in 8 steps. It is small, and quick to train and to use.",
    variant="turbo",
    needs_training_adapter=True,
    training_adapter_rank=64,
    repo=_TURBO_REPO,
    subfolder="zimage-turbo",
    components={**ZIMAGE.components, "transformer": 24.6},  # it is stored in fp32
    siblings=(
        Sibling(
            title="Z-Image",
            repos=(_BASE_REPO,),
            config_file=_SCHEDULER_CONFIG,
            values={"shift": BASE_SHIFT},
            fix=(
                f"Choose the model zimage. If these weights are distilled, set shift to {TURBO_SHIFT} in their "
                f"{_SCHEDULER_CONFIG}."
            ),
        ),
        Sibling(
            title="Z-Image-De-Turbo",
            repos=("ostris/Z-Image-De-Turbo",),
            config_file=_SCHEDULER_CONFIG,
            values={},
            fix="It is no longer distilled, so choose the model zimage with these weights.",
        ),
        _OMNI,
    ),
)
