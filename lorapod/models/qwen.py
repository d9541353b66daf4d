"""Qwen-Image and Qwen-Image-Edit, with their later releases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorapod.models.architecture import Architecture, Block, double_stream_layers, repeated
from lorapod.models.file_layout import FileLayout, Shapes
from lorapod.models.lora_names import QWEN_NAMES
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
    forward_temporaries = 17.5 * width
    if config.get("zero_cond_t"):
        block = _with_control_modulation(block)
        forward_temporaries += 2 * width  # traced with three controls, which are most of the tokens
    embedders_and_head = width * (text_width + 3 * width + 400) + 2**20
    biases_and_norms = depth * 31 * width
    return Architecture(
        width=width,
        heads=heads,
        kept_in_mlp=8 * width,
        backward_temporaries=9.25 * width,
        forward_temporaries=forward_temporaries,
        text_width=text_width,
        blocks=repeated("transformer_blocks", block, depth),
        other_parameters=embedders_and_head + biases_and_norms,
    )


def _with_control_modulation(block: Block) -> Block:
    """Describe a block that modulates the control pictures at time 0, and so chooses a modulation for each token."""
    return replace(
        block,
        layers=tuple(replace(layer, stream="twice") if layer.stream == "once" else layer for layer in block.layers),
        kept={2: 46, 4: 76.2},
        kept_compiled=29,
        moved=670,
        launches=358,
        launches_compiled=140,
    )


def _sizes(shapes: Shapes) -> dict[str, Any]:
    width, in_channels = shapes.of("img_in.weight")
    (head_width,) = shapes.of("transformer_blocks.0.attn.norm_k.weight")
    sizes = {
        "in_channels": in_channels,
        "num_layers": shapes.depth("transformer_blocks"),
        "num_attention_heads": width // head_width,
        "attention_head_dim": head_width,
        "joint_attention_dim": shapes.of("txt_in.weight")[1],
        "use_additional_t_cond": shapes.has("time_text_embed.addition_t_embedding.weight"),
    }
    if shapes.has("__index_timestep_zero__"):  # ComfyUI's marker for 2511. Many files of that model lack it.
        sizes["zero_cond_t"] = True
    return sizes


SPEC = FamilySpec(
    name="qwen",
    trainer_class="Qwen",
    transformer_class="QwenImageTransformer2DModel",
    latent=LatentSpec(channels=16, spatial=8, temporal=4, patch=2, token_multiple=1),
    side_multiple=32,
    text=TextSpec(
        max_tokens=1024,
        fixed_length=False,
        length_multiple=1,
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
    file_layout=FileLayout(
        native_key=None,
        diffusers_key="transformer_blocks.0.img_mod.1.weight",
        last_layers=("norm_out.linear", "proj_out"),
        sizes=_sizes,
        switches=("zero_cond_t", "use_additional_t_cond"),
        other_models={},
        fused={},
    ),
    lora_names=QWEN_NAMES,
    cached_position_tables=128,
    snippet=SnippetSpec(
        guidance_argument="true_cfg_scale",
        guidance_offset=0,
        takes_negative_prompt=True,
        control_side_argument=None,
        vae_in_fp32=False,
        pipeline_loads_lokr=False,
        lokr_prefix="diffusion_model",
    ),
    upstream_components=(),
)

_LAYERED = Sibling(
    title="Qwen-Image-Layered",
    repos=("Qwen/Qwen-Image-Layered",),
    config_file="transformer/config.json",
    values={"use_additional_t_cond": True},
    fix="lorapod does not support that model. Give other weights.",
)
_EDIT_2511 = Sibling(
    title="Qwen-Image-Edit-2511",
    repos=("Qwen/Qwen-Image-Edit-2511",),
    config_file="transformer/config.json",
    values={"zero_cond_t": True},
    fix="Choose the model qwen_image_edit_2511, which in a job file is arch qwen_image_edit_plus:2511.",
)
# Older configs lack the key. diffusers writes it as false when it saves such weights again.
_BEFORE_2511 = tuple(
    Sibling(
        title="a Qwen-Image model without zero_cond_t",
        repos=(),
        config_file="transformer/config.json",
        values={"zero_cond_t": value},
        fix=(
            "Choose the model that they come from, such as qwen_image_edit_2509. If they do come from "
            "Qwen-Image-Edit-2511, set zero_cond_t to true in transformer/config.json."
        ),
    )
    for value in (None, False)
)

QWEN_IMAGE = Model(
    key="qwen_image",
    title="Qwen-Image",
    purpose="Images with lettering. It is the older release of Qwen-Image-2512.",
    kind="image",
    spec=SPEC,
    arch="qwen_image",
    variant="2508",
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
    siblings=(_LAYERED, _EDIT_2511),
    base_model_version="qwen_image",
    spec_architecture="Qwen-Image",
    licence="Apache-2.0",
    hub_licence={"license": "apache-2.0"},
)

QWEN_IMAGE_EDIT = replace(
    QWEN_IMAGE,
    key="qwen_image_edit",
    title="Qwen-Image-Edit",
    purpose="Edits from one 'before' image. It is the oldest Qwen-Image-Edit.",
    kind="edit",
    arch="qwen_image_edit",
    variant="edit",
    controls=ControlSpec(
        min_count=1,
        max_count=1,
        vae_area=None,
        capping=None,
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
    purpose="Edits from up to three 'before' images. It is the release before 2511.",
    arch="qwen_image_edit_plus",
    variant="2509",
    controls=ControlSpec(
        min_count=1,
        max_count=3,
        vae_area=1024**2,
        capping=None,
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

# No config tells this model from Qwen-Image. Only the weights differ.
QWEN_IMAGE_2512 = replace(
    QWEN_IMAGE,
    key="qwen_image_2512",
    title="Qwen-Image-2512",
    purpose="Images with lettering, and more natural people than Qwen-Image. It is large.",
    variant="2512",
    repo="Qwen/Qwen-Image-2512",
    subfolder="qwen-image-2512",
    recovery=("uint3", "qwen_image_2512_torchao_uint3.safetensors"),
)

QWEN_IMAGE_EDIT_2511 = replace(
    QWEN_IMAGE_EDIT_2509,
    key="qwen_image_edit_2511",
    title="Qwen-Image-Edit-2511",
    purpose="Edits that keep faces and layouts. It is large, and made only for editing.",
    variant="2511",
    repo="Qwen/Qwen-Image-Edit-2511",
    subfolder="qwen-image-edit-2511",
    recovery=("uint3", "qwen_image_edit_2511_torchao_uint3.safetensors"),
    identifying_config={"zero_cond_t": True},
    siblings=(_LAYERED, *_BEFORE_2511),
    spec_architecture="Qwen-Image-Edit-2511",
)
