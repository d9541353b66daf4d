"""A job as the planner sees it: sizes and counts, and no files."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorapod.config.checks import trained_experts
from lorapod.config.distilled import previewed_distilled
from lorapod.config.samples import PreviewRequest, previews_of
from lorapod.config.schema import ProcessConfig
from lorapod.data.items import ScannedDataset
from lorapod.formats.plan import padded_length
from lorapod.models import Expert, Model
from lorapod.models.architecture import Architecture, Stream
from lorapod.models.sizes import Size, bucket_size, control_sizes
from lorapod.models.spec import LatentSpec

_MAX_PLANNED_SIZES = 12  # more buckets than this share their plans
_MIN_SIZE_RATIO = 1.02  # buckets whose token counts are closer than this always share a plan
_USUAL_ITEMS = 20
_USUAL_CAPTION = "x" * 200
# No tokenizer is loaded, so this overestimates the tokens. English takes about four bytes a token, and Chinese three.
_BYTES_PER_TOKEN = 2
_MARKUP_TOKENS = 8  # around a caption, and around each control picture
_BucketKey = tuple[Size, int, tuple[Size, ...]]  # the target's size, its frames, and its controls' own sizes


@dataclass(frozen=True, kw_only=True)
class Bucket:
    """Items of one shape, or one preview."""

    latent: LatentSpec
    size: Size
    frames: int = 1
    controls: tuple[Size, ...] = ()  # as the VAE gets them
    text_tokens: int  # of the longest caption
    seen_pixels: int = 0  # the controls' pixels that the text encoder sees
    slot_tokens: int = 0  # the text encoder's tokens for them, if those are not among `text_tokens`
    distinct: int = 1  # pictures or clips to encode
    shapes: int = 1  # how many buckets of the dataset were merged into this one
    count: float = 1  # items in an epoch; for a preview, passes through the transformer

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    @functools.cached_property
    def tokens(self) -> int:
        """The image tokens of one item, with those of its controls."""
        return self.latent.tokens(self.size, self.frames) + sum(map(self.latent.tokens, self.controls))

    def rows(self, stream: Stream) -> int:
        """Count the rows of one item in a stream."""
        target = self.latent.tokens(self.size, self.frames)
        return {
            "target": target,
            "controls": self.tokens - target,
            "image": self.tokens,
            "text": self.text_tokens,
            "both": self.tokens + self.text_tokens,
            "once": 1,
            "twice": 2,
        }[stream]

    def padded(self) -> "Bucket":
        """Return the bucket with its text padded, as it is on a GPU."""
        return replace(self, text_tokens=padded_length(self.tokens, self.text_tokens, self.latent.token_multiple))


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Model
    process: ProcessConfig
    architecture: Architecture
    buckets: Sequence[Bucket]
    previews: Sequence[Bucket]
    steps_left: int
    recovery: tuple[str, str] | None = None  # a qtype, and an adapter that was made for exactly these weights
    precision: str | None = None  # at which the job has trained so far
    has_negligible_encoders: bool = False  # they are so much smaller than the stock ones that they count as nothing
    compile_cached: bool = False

    @property
    def itemsize(self) -> int:
        return 4 if self.process.train.dtype == "fp32" else 2

    @property
    def has_ragged_text(self) -> bool:
        """Whether the text has as many tokens as its caption, and no fixed length."""
        return not self.model.spec.text.fixed_length

    @functools.cached_property
    def block_parameters(self) -> int:
        """The number of frozen weights in the blocks of the experts that are loaded."""
        return len(self.experts) * sum(block.size for _, block in self.architecture.blocks)

    @property
    def trained(self) -> list[Expert]:
        return trained_experts(self.model, self.process)

    @property
    def experts(self) -> Sequence[Expert]:
        """The experts that are loaded. A preview passes through all of them."""
        if self.previews:
            return self.model.experts
        return self.trained

    @property
    def previews_on_distilled(self) -> bool:
        return bool(self.previews and previewed_distilled(self.model, self.process))

    @property
    def preview_rounds(self) -> int:
        train = self.process.train
        every = self.process.sample.sample_every
        rounds = math.ceil(self.steps_left / every) if every else 1
        if self.steps_left == train.steps and not train.skip_first_sample:
            rounds += 1  # before the first step
        return rounds

    def with_settings(
        self, *, model: Mapping[str, Any] | None = None, train: Mapping[str, Any] | None = None, **top_level: Any
    ) -> "Workload":
        """Return the workload with other values in its job file's `model` and `train` sections, or beside them."""
        sections = {
            "model": self.process.model.model_copy(update=model),
            "train": self.process.train.model_copy(update=train),
        }
        return replace(self, process=self.process.model_copy(update={**sections, **top_level}))

    def at_most(self, resolution: int, frames: int) -> "Workload":
        """Estimate the workload after lowering the job's resolution and frame count to these."""

        def shrunk(bucket: Bucket) -> Bucket:
            size = bucket_size(bucket.size, resolution, self.model.side_multiple)
            controls = tuple(size if control == bucket.size else control for control in bucket.controls)
            return replace(bucket, size=size, frames=min(frames, bucket.frames), controls=controls)

        return replace(self, buckets=list(map(shrunk, self.buckets)), previews=list(map(shrunk, self.previews)))

    def sizes(self) -> list[Bucket]:
        """Return the buckets, smallest first. Those of nearly the same size are merged into the largest of them."""
        largest_first = sorted(self.buckets, key=lambda bucket: -bucket.tokens)
        spread = largest_first[0].tokens / largest_first[-1].tokens
        ratio = max(_MIN_SIZE_RATIO, spread ** (1 / (_MAX_PLANNED_SIZES - 1)))
        merged: list[Bucket] = []
        for bucket in largest_first:
            if merged and bucket.tokens * ratio > merged[-1].tokens:
                merged[-1] = _merge(merged[-1], bucket)
            else:
                merged.append(bucket)
        return merged[::-1]


def bucket_of(
    model: Model, process: ProcessConfig, size: Size, frames: int, controls: Sequence[Size], caption: str
) -> Bucket:
    """Describe one item that is trained at `size`. `controls` are the control pictures' own sizes."""
    match_target = process.model.model_kwargs.match_target_res
    # A preview may name controls for a model that takes none. It is skipped later, with a warning.
    sized = [control_sizes(model, control, size, match_target, len(controls)) for control in controls if model.controls]
    for_text_encoder = [for_text for _, for_text in sized]
    vision = model.control_vision
    slot_tokens = sum(map(vision.tokens, for_text_encoder)) if vision and vision.area is None else 0
    return Bucket(
        latent=model.spec.latent,
        size=size,
        frames=frames,
        controls=tuple(for_vae for for_vae, _ in sized),
        text_tokens=_estimate_text_tokens(model, caption, for_text_encoder) - slot_tokens,
        slot_tokens=slot_tokens,
        seen_pixels=sum(map(math.prod, for_text_encoder)),
    )


def dataset_buckets(model: Model, process: ProcessConfig, datasets: Sequence[ScannedDataset]) -> list[Bucket]:
    longest_caption: dict[_BucketKey, str] = {}
    repeats: dict[_BucketKey, list[int]] = collections.defaultdict(list)  # one number for each picture to encode
    for dataset in datasets:
        prefix = max(process.trigger_of(dataset.settings), process.train.diff_output_preservation_class, key=len)
        flips = (1 + dataset.settings.flip_x) * (1 + dataset.settings.flip_y)
        for item in dataset.items:
            caption = f"{prefix} {dataset.caption_of(item)}"
            controls = tuple(control.size for control in item.controls)
            for size in dataset.buckets_of(item, model):
                key = (size, len(item.frames) or 1, controls)
                longest_caption[key] = max(longest_caption.get(key, ""), caption, key=_utf8_length)
                repeats[key] += [dataset.settings.num_repeats * item.repeats] * flips
    return [
        replace(bucket_of(model, process, *key, longest_caption[key]), distinct=len(counts), count=sum(counts))
        for key, counts in repeats.items()
    ]


def usual_buckets(model: Model, process: ProcessConfig) -> list[Bucket]:
    """Stand in for a dataset that has not been read: 20 square items at each resolution."""
    buckets = []
    for dataset in process.datasets:
        controls = len(dataset.control_folders) or int(model.needs_controls)
        for resolution in dataset.resolution:
            side = resolution // model.side_multiple * model.side_multiple
            size = (side, side)
            bucket = bucket_of(model, process, size, dataset.num_frames, [_large(size)] * controls, _USUAL_CAPTION)
            buckets.append(replace(bucket, distinct=_USUAL_ITEMS, count=_USUAL_ITEMS))
    return buckets


def preview_buckets(model: Model, process: ProcessConfig) -> list[Bucket]:
    return [preview_bucket(model, process, preview) for preview in previews_of(model, process)]


def preview_bucket(model: Model, process: ProcessConfig, preview: PreviewRequest) -> Bucket:
    size = (preview.width, preview.height)
    text = max(preview.prompt, preview.negative, key=len)
    controls = [_large(size)] * len(preview.controls)  # a control's area hardly depends on its shape
    bucket = bucket_of(model, process, size, preview.frames, controls, text)
    passes_per_step = 2 if model.uses_cfg and preview.guidance > 1 else 1
    return replace(bucket, count=preview.steps * passes_per_step)


def _large(size: Size) -> Size:
    """Stand in for a control that has not been read: it has this aspect, and is above any model's cap on the area."""
    width, height = size
    return 256 * width, 256 * height


def _merge(larger: Bucket, smaller: Bucket) -> Bucket:
    return replace(
        larger,
        text_tokens=max(larger.text_tokens, smaller.text_tokens),
        distinct=larger.distinct + smaller.distinct,
        shapes=larger.shapes + smaller.shapes,
        count=larger.count + smaller.count,
    )


def _estimate_text_tokens(model: Model, caption: str, pictures: Sequence[Size]) -> int:
    text = model.spec.text
    if text.fixed_length:
        return text.max_tokens
    tokens = math.ceil(_utf8_length(caption) / _BYTES_PER_TOKEN) + _MARKUP_TOKENS
    vision = model.control_vision
    if vision and pictures:  # a prompt with pictures is never truncated
        return tokens + sum(vision.tokens(size) + _MARKUP_TOKENS for size in pictures)
    return text.rows(tokens)


def _utf8_length(text: str) -> int:
    return len(text.encode())
