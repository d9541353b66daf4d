"""The model table. A model is one row here and one preset."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

Family = Literal["flux", "wan", "qwen"]
RECOVERY = "recovery_adapter"  # its name among a job's weights
RECOVERY_REPO = "ostris/accuracy_recovery_adapters"


@dataclass(frozen=True)
class Source:
    """A folder in a Hub repo; "" is the repo's root."""

    repo: str
    folder: str


@dataclass(frozen=True)
class Expert:
    """One transformer, and the noise levels (low, high] that it is trained on."""

    component: str = "transformer"
    name: str | None = None
    noise_range: tuple[float, float] = (0.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class Model:
    key: str
    title: str
    purpose: str
    family: Family
    arch: str
    repo: str
    kind: Literal["image", "video", "edit"]
    subfolder: str  # in the bundle repo
    components: Mapping[str, float]  # diffusers subfolder -> rough size on the Hub, GB
    transformer_class: str
    in_channels: int = 64
    pipeline_class: str
    marks: Mapping[str, object] = field(default_factory=dict)  # config values that tell it from its siblings
    base_model_version: str  # as LoRA managers know it
    spec_architecture: str  # as ModelSpec's readers know it
    licence: str = "Apache-2.0"
    hub_licence: Mapping[str, str] = field(default_factory=lambda: {"license": "apache-2.0"})  # a card's keys
    gated: bool = False
    side_multiple: int = 32
    max_controls: int = 0
    experts: tuple[Expert, ...] = (Expert(),)
    mirrors: tuple[str, ...] = ()  # other repos that hold these same weights; the maker's comes last
    borrowed: Mapping[str, Source] = field(default_factory=dict)  # for parts that `repo` may lack
    bf16_copies: Mapping[str, Source] = field(default_factory=dict)  # of parts that `repo` holds in fp32
    recovery: tuple[str, str] | None = None  # a qtype, and the file in RECOVERY_REPO that was made for it
    sizes: Mapping[str, object] = field(default_factory=dict)  # where its config is not its class's default

    @property
    def repos(self) -> tuple[str, ...]:
        return (self.repo, *self.mirrors)

    @property
    def makers_repo(self) -> str:
        """A whole pipeline, which `repo` need not be."""
        return self.repos[-1]

    @property
    def stock_config(self) -> dict[str, object]:
        """Of the transformer, less its class's defaults."""
        return {**self.marks, **self.sizes}

    def sources(self, component: str, *, prefer_bf16: bool) -> list[Source]:
        """List the places that hold a component, in order of preference."""
        sources = [
            self.bf16_copies.get(component) if prefer_bf16 else None,
            Source(self.repo, component),
            self.borrowed.get(component),
            *(Source(repo, component) for repo in self.mirrors),
        ]
        return list(dict.fromkeys(source for source in sources if source))


def _flux(variant: str, purpose: str) -> Model:
    return Model(
        key=f"flux_{variant}",
        title=f"FLUX.1 [{variant}]",
        purpose=purpose,
        family="flux",
        arch="flux",
        repo=f"black-forest-labs/FLUX.1-{variant}",
        kind="image",
        subfolder=f"flux-{variant}",
        components={
            "transformer": 23.8,
            "vae": 0.17,
            "text_encoder": 0.25,
            "text_encoder_2": 9.5,
            "tokenizer": 0.002,
            "tokenizer_2": 0.003,
        },
        transformer_class="FluxTransformer2DModel",
        pipeline_class="FluxPipeline",
        marks={"guidance_embeds": variant == "dev"},
        base_model_version="flux.1",
        spec_architecture=f"flux-1-{variant}",
        gated=True,
    )


_FLUX_DEV = replace(
    _flux("dev", "Pictures of a person, an object or a style. A good first choice."),
    licence="FLUX.1 [dev] Non-Commercial License",
    hub_licence={
        "license": "other",
        "license_name": "flux-1-dev-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md",
    },
)

_UMT5 = {name: Source("ai-toolkit/umt5_xxl_encoder", name) for name in ("text_encoder", "tokenizer")}


def _wan21(key: str, size: str, transformer_gb: float, layers: int, **sizes: int) -> Model:
    return Model(
        key=key,
        title=f"Wan 2.1 {size}",
        purpose="Video: a look from photos, or a motion from clips.",
        family="wan",
        arch="wan21",
        repo=f"Wan-AI/Wan2.1-T2V-{size}-Diffusers",
        kind="video",
        subfolder=key.replace("_", "-"),
        components={"transformer": transformer_gb, "vae": 0.5, "text_encoder": 11.4, "tokenizer": 0.02},
        transformer_class="WanTransformer3DModel",
        in_channels=16,
        pipeline_class="WanPipeline",
        marks={"num_layers": layers},
        sizes=sizes,
        base_model_version="wan_2.1",
        spec_architecture=f"wan-2_1-text2video-{size.lower().replace('.', '_')}",
        side_multiple=16,
        borrowed=_UMT5,
        bf16_copies={"text_encoder": _UMT5["text_encoder"]},
    )


_WAN22 = Model(
    key="wan22_14b",
    title="Wan 2.2 14B",
    purpose="Video: a look from photos, or a motion from clips. The newest Wan, with two LoRA files.",
    family="wan",
    arch="wan22_14b",
    repo="ai-toolkit/Wan2.2-T2V-A14B-Diffusers-bf16",
    kind="video",
    subfolder="wan22-14b",
    components={"transformer": 28.6, "transformer_2": 28.6, "vae": 0.25, "text_encoder": 11.4, "tokenizer": 0.02},
    transformer_class="WanTransformer3DModel",
    in_channels=16,
    pipeline_class="WanPipeline",
    base_model_version="wan_2.2_14b",
    spec_architecture="wan-2_2-text2video-14b",
    side_multiple=16,
    experts=(Expert("transformer", "high_noise", (0.875, 1.0)), Expert("transformer_2", "low_noise", (0.0, 0.875))),
    mirrors=("Wan-AI/Wan2.2-T2V-A14B-Diffusers",),
    borrowed={**_UMT5, "vae": Source("ai-toolkit/wan2.1-vae", "")},
    recovery=("uint4", "wan22_14b_t2i_torchao_uint4.safetensors"),
)


_QWEN_PURPOSES = {
    0: "Pictures of a person, an object or a style, and good at lettering.",
    1: "An edit, learned from pairs of pictures: before and after.",
    3: "An edit, learned from up to three 'before' pictures and one 'after'.",
}


def _qwen(key: str, arch: str, repo: str, max_controls: int) -> Model:
    processor = {"processor": 0.02} if max_controls else {}
    return Model(
        key=key,
        title=repo.partition("/")[2],
        purpose=_QWEN_PURPOSES[max_controls],
        family="qwen",
        arch=arch,
        repo=repo,
        kind="edit" if max_controls else "image",
        subfolder=key.replace("_", "-"),
        components={"transformer": 40.9, "vae": 0.25, "text_encoder": 16.6, "tokenizer": 0.005, **processor},
        transformer_class="QwenImageTransformer2DModel",
        pipeline_class=f"{arch.title().replace('_', '')}Pipeline",
        base_model_version="qwen_image",
        spec_architecture=arch.title().replace("_", "-"),
        max_controls=max_controls,
        recovery=("uint3", f"{key}_torchao_uint3.safetensors"),
    )


MODELS: Mapping[str, Model] = {
    model.key: model
    for model in (
        _wan21("wan21_1b", "1.3B", 5.7, 30, num_attention_heads=12, ffn_dim=8960),
        _wan21("wan21_14b", "14B", 57.2, 40),
        _WAN22,
        _qwen("qwen_image", "qwen_image", "Qwen/Qwen-Image", 0),
        _qwen("qwen_image_edit", "qwen_image_edit", "Qwen/Qwen-Image-Edit", 1),
        _qwen("qwen_image_edit_2509", "qwen_image_edit_plus", "Qwen/Qwen-Image-Edit-2509", 3),
        _FLUX_DEV,
        _flux("schnell", "Pictures in four steps: quicker to use than [dev], with less detail."),
    )
}
DEFAULT_MODEL = "wan22_14b"


def stock_model(repo: str) -> Model | None:
    """The model whose stock weights this Hub repo holds."""
    return next((m for m in MODELS.values() if repo.lower() in map(str.lower, m.repos)), None)
