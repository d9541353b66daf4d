"""The records that describe a model family and each of its models, without torch.

Code outside `lorapod/models/` and a family's trainer module reads these facts, and never asks which family it has.
No fact about a network has a default, so a new family cannot inherit another's by accident.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lorapod.models.architecture import Architecture
from lorapod.models.file_layout import FileLayout
from lorapod.models.lora_names import LoraNames

Size = tuple[int, int]  # width, height
# What a folder of weights is for. It decides which files the folder needs, and whether it is fingerprinted.
ComponentRole = Literal[
    "transformer",
    "vae",
    "text_encoder",
    "text_encoder_with_processor",
    "tokenizer",
    "processor",
    "scheduler",
    "captioner",
]
TEXT_ENCODER_ROLES: tuple[ComponentRole, ...] = ("text_encoder", "text_encoder_with_processor")
ROLES_WITHOUT_WEIGHTS = ("tokenizer", "processor", "scheduler")
DISTILLED = "distilled_transformer"  # the name of a distilled model's transformer among a job's weights


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """How pixels become latents, and latents become the transformer's tokens."""

    channels: int
    spatial: int  # pixels along each side of one latent
    temporal: int  # frames in one latent frame, except the first, which holds one
    patch: int  # latents along each side of one token
    token_multiple: int  # the transformer fills up the image's tokens, and the text's, to a multiple of this

    @property
    def token_side(self) -> int:
        """The pixels along each side of one token. A picture's sides must be multiples of this."""
        return self.spatial * self.patch

    def shape(self, size: Size, frames: int = 1) -> tuple[int, int, int, int]:
        """Return the latents' (channels, frames, height, width) for one picture or clip."""
        width, height = size
        return self.channels, (frames - 1) // self.temporal + 1, height // self.spatial, width // self.spatial

    def tokens(self, size: Size, frames: int = 1) -> int:
        """Count the tokens of one picture or clip."""
        return self.tokens_in(self.shape(size, frames))

    def tokens_in(self, latent_shape: Sequence[int]) -> int:
        """Count the tokens of one sample whose latents' shape ends in (frames, height, width)."""
        frames, height, width = latent_shape[-3:]
        return frames * (height // self.patch) * (width // self.patch)

    def fit_frames(self, count: int) -> int:
        """Map a frame count to one that the VAE takes, as the stock pipelines do. This can round up by one."""
        if self.temporal == 1:
            return count
        return count // self.temporal * self.temporal + 1

    def frames_within(self, available: int) -> int:
        """Return the largest frame count that the VAE takes and that is at most `available`."""
        return (available - 1) // self.temporal * self.temporal + 1


@dataclass(frozen=True, kw_only=True)
class TextSpec:
    """The text as the transformer gets it, and the memory of the stock text encoders in bf16."""

    max_tokens: int
    fixed_length: bool  # True: always `max_tokens` rows. False: as many rows as the caption has tokens
    length_multiple: int  # of the rows; the model attends to the padding up to this multiple
    template_tokens: int  # the most tokens that the encoder reads before the caption, and that are then dropped
    weight_bytes: float
    linear_bytes: float  # the part of `weight_bytes` that can be quantised
    quantising_bytes: float  # the extra peak while the encoder is being quantised
    batch_bytes: float  # activations, for each batch
    token_bytes: float  # activations, for each token of a batch

    def rows(self, tokens: int) -> int:
        """Count the rows for a prompt of this many tokens, if the text has no fixed length."""
        return min(math.ceil(tokens / self.length_multiple) * self.length_multiple, self.max_tokens)


@dataclass(frozen=True, kw_only=True)
class PixelCost:
    """A VAE's peak activations, in bytes for each pixel of one frame."""

    encoding: int
    decoding: int


@dataclass(frozen=True, kw_only=True)
class VaeCost:
    """The memory of the stock VAE in bf16, from traces at 512 px and 1024 px."""

    weight_bytes: float
    picture: PixelCost
    clip: PixelCost | None  # None if the family has no video model

    def per_pixel(self, frames: int) -> PixelCost:
        if self.clip and frames > 1:
            return self.clip
        return self.picture


@dataclass(frozen=True, kw_only=True)
class ControlVision:
    """How a text encoder that can see gets the control pictures."""

    # Each is scaled to this many pixels. With None it has the VAE's size, and the encoder's tokens for it are only
    # slots, which the transformer fills with its latents.
    area: int | None
    token_side: int  # pixels along each side of one of the encoder's tokens

    def tokens(self, size: Size) -> int:
        return math.prod(math.ceil(side / self.token_side) for side in size)


@dataclass(frozen=True, kw_only=True)
class Canvas:
    """The limits of a picture that is padded to the next multiple with its mirror image, so that nothing is cut."""

    area: int
    min_side: int
    max_side: int


@dataclass(frozen=True, kw_only=True)
class ControlCapping:
    """Controls are never enlarged. One above `vae_area` is shrunk to it, and each is then cropped to a multiple."""

    lone_canvas: Canvas | None  # if given, an item's only control is fitted into this instead


@dataclass(frozen=True, kw_only=True)
class ControlSpec:
    """The control pictures that a model takes, and how they are sized."""

    min_count: int  # 0 if they are optional
    max_count: int
    # The VAE gets each control whole, scaled to this area. None aligns it with the target instead: see `is_aligned`.
    vae_area: int | None
    capping: ControlCapping | None  # None stretches every control to `vae_area`
    side_multiple: int  # of a control that is scaled to an area
    vision: ControlVision | None  # None if only the VAE sees them
    upstream_key: str  # the key of a preview's first control in ostris/ai-toolkit

    @property
    def is_aligned(self) -> bool:
        """Whether a control takes the target's size, crop and flip, so that their pixels line up."""
        return self.vae_area is None


@dataclass(frozen=True, kw_only=True)
class SnippetSpec:
    """What example code needs to know about the family's diffusers pipelines."""

    guidance_argument: str
    guidance_offset: int  # what that argument takes beyond the ordinary scale, at which 1 is no guidance
    takes_negative_prompt: bool
    # The argument whose square is the area that the pipeline scales controls to. None if it has no such argument.
    control_side_argument: str | None
    vae_in_fp32: bool
    pipeline_loads_lokr: bool  # whether `load_lora_weights` takes a LoKr
    # What a file's keys have before diffusers' name of a layer. The transformer's `load_lora_adapter` needs it to load
    # a LoKr. None if the keys have other names than diffusers'.
    lokr_prefix: str | None


@dataclass(frozen=True, kw_only=True)
class ModularSnippetSpec(SnippetSpec):
    """The same for a modular pipeline. Its guider takes `guidance_argument`."""

    blocks_class: str
    prompt_rewriter: str  # the block that example code removes, as it would download a large language model


@dataclass(frozen=True, kw_only=True)
class FamilySpec:
    """What all models of one architecture have in common."""

    name: str  # also the name of its module in `lorapod_trainer.families`
    trainer_class: str  # the class in that module
    transformer_class: str  # in diffusers
    latent: LatentSpec
    side_multiple: int  # of training buckets; a multiple of `latent.token_side`
    text: TextSpec
    vae_cost: VaeCost
    roles: Mapping[str, ComponentRole]  # of each diffusers subfolder that a model of the family may have
    architecture: Callable[[Mapping[str, Any]], Architecture]  # from the transformer's config
    file_layout: FileLayout
    lora_names: LoraNames
    # How many position tables diffusers caches before it frees one. None if they are computed in every pass.
    cached_position_tables: int | None
    snippet: SnippetSpec
    # Folders, named after their role, that only ostris/ai-toolkit reads. None if it cannot read a diffusers folder.
    upstream_components: tuple[ComponentRole, ...] | None


@dataclass(frozen=True)
class Source:
    """A folder in a Hub repo; "" is the repo's root."""

    repo: str
    folder: str
    revision: str = "main"


@dataclass(frozen=True)
class Expert:
    """One transformer, and the noise levels (low, high] that it is trained on."""

    component: str = "transformer"
    name: str | None = None
    noise_range: tuple[float, float] = (0.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class Sibling:
    """Other weights of the same class. They may load without an error, so they are refused when they are recognised."""

    title: str
    repos: tuple[str, ...]
    config_file: str  # relative to a diffusers folder, such as "model_index.json" or "transformer/config.json"
    values: Mapping[str, object]  # all of these in that file identify the sibling; None matches a missing key
    fix: str  # a sentence that tells the user what to do
    name_pattern: str | None = None  # finds it in a file's or a repo's name, in lower case; a name proves nothing


@dataclass(frozen=True, kw_only=True)
class Distilled:
    """A few-step copy of a model, on which that model's LoRAs are used. Only its one transformer's weights differ."""

    title: str
    repo: str
    subfolder: str  # in the bundle repo
    gigabytes: float  # the rough size of its transformer on the Hub
    gated: bool
    steps: int
    guidance: float
    shift: float  # the factor of its timestep shift, at every size


@dataclass(frozen=True, kw_only=True)
class Model:
    """One row of the model table."""

    key: str
    title: str
    purpose: str
    kind: Literal["image", "video", "edit"]
    spec: FamilySpec
    arch: str  # `model.arch` in a job file
    variant: str  # tells this model from the others of its `arch`: as `<arch>:<variant>`, or in a fine-tune's path
    controls: ControlSpec | None
    uses_cfg: bool  # whether sampling adds a pass with the negative prompt; distilled models do not
    needs_training_adapter: bool  # whether training without `assistant_lora_path` undoes its distillation
    training_adapter_rank: int = 64  # the planner counts a training adapter as a LoRA of this rank on the blocks
    experts: tuple[Expert, ...]
    # Image-to-video: the model is given each clip's first frame, and a preview's `ctrl_img`. Those are no controls.
    starts_from_picture: bool = False
    preview_multiple: int | None = None  # of a generated picture's sides, if that is more than a token's side
    matches_target_by_default: bool = False  # `match_target_res` if a job leaves it out, as in ostris/ai-toolkit

    # The weights
    repo: str
    subfolder: str  # in the bundle repo
    components: Mapping[str, float]  # diffusers subfolder -> rough size on the Hub, in GB
    gated: bool
    distilled: Distilled | None = None
    mirrors: tuple[str, ...] = ()  # other repos that hold these same weights; the maker's comes last
    repacks: tuple[str, ...] = ()  # repos that hold them as single files; a job that names one loads `repo`
    borrowed: Mapping[str, Source] = field(default_factory=dict)  # for components that `repo` may lack
    bf16_copies: Mapping[str, Source] = field(default_factory=dict)  # of components that `repo` holds in fp32
    recovery: tuple[str, str] | None = None  # a qtype, and the file in RECOVERY_REPO that was made for it

    # The configs in those weights
    pipeline_class: str
    in_channels: int
    identifying_config: Mapping[str, object]  # the transformer's values that tell it from others of its `arch`
    other_config: Mapping[str, object]  # its other values that differ from the class's defaults
    siblings: tuple[Sibling, ...] = ()

    # What a published LoRA says about its base model
    base_model_version: str  # as LoRA managers know it
    spec_architecture: str  # as ModelSpec's readers know it
    licence: str
    hub_licence: Mapping[str, str]  # keys of a model card's front matter

    @property
    def family(self) -> str:
        return self.spec.name

    @property
    def transformer_class(self) -> str:
        return self.spec.transformer_class

    @property
    def side_multiple(self) -> int:
        return self.spec.side_multiple

    @property
    def max_controls(self) -> int:
        return self.controls.max_count if self.controls else 0

    @property
    def needs_controls(self) -> bool:
        return self.controls is not None and self.controls.min_count > 0

    @property
    def kinds(self) -> tuple[str, ...]:
        """What the model can learn. An image model that takes controls also learns edits, from a dataset of pairs."""
        if self.kind == "image" and self.controls:
            return self.kind, "edit"
        return (self.kind,)

    @property
    def has_aligned_controls(self) -> bool:
        return self.controls is not None and self.controls.is_aligned

    @property
    def control_vision(self) -> ControlVision | None:
        return self.controls.vision if self.controls else None

    @property
    def repos(self) -> tuple[str, ...]:
        return (self.repo, *self.mirrors)

    @property
    def gigabytes(self) -> dict[str, float]:
        """The rough size on the Hub of each component, and of the distilled transformer."""
        distilled = {DISTILLED: self.distilled.gigabytes} if self.distilled else {}
        return {**self.components, **distilled}

    @property
    def makers_repo(self) -> str:
        """The maker's own repo. It holds a whole pipeline, which `repo` need not."""
        return self.repos[-1]

    @property
    def stock_config(self) -> dict[str, object]:
        """The stock transformer's config, without its class's defaults."""
        return {**self.identifying_config, **self.other_config}

    @property
    def weight_components(self) -> list[str]:
        """The names of the components that hold weights, in the table's order."""
        return [name for name in self.components if self.spec.roles[name] not in ROLES_WITHOUT_WEIGHTS]

    def components_with(self, *roles: ComponentRole) -> list[str]:
        """Name the components that have one of these roles, in the table's order."""
        return [name for name in self.components if self.spec.roles[name] in roles]

    def sources(self, component: str, *, prefer_bf16: bool) -> list[Source]:
        """List the places that hold a component, in order of preference."""
        sources = [
            self.bf16_copies.get(component) if prefer_bf16 else None,
            Source(self.repo, component),
            self.borrowed.get(component),
            *(Source(repo, component) for repo in self.mirrors),
        ]
        return list(dict.fromkeys(source for source in sources if source))
