"""A job as the planner sees it: sizes and counts, and no files."""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lorapod.config.checks import trained_experts
from lorapod.config.samples import PreviewRequest, previews_of
from lorapod.config.schema import ProcessConfig
from lorapod.data.items import ScannedDataset
from lorapod.formats.plan import padded_length
from lorapod.models import Expert, Model
from lorapod.models.blocks import Architecture
from lorapod.models.sizes import Size, bucket_size, control_sizes

_MOST_SIZES = 12  # that get a plan of their own
_Shape = tuple[Size, int, tuple[Size, ...]]  # the target's size, its frames, and its controls' own sizes
_USUAL_PICTURES, _USUAL_CAPTION = 20, "x" * 200


@dataclass(frozen=True, kw_only=True)
class Bucket:
    size: Size
    frames: int = 1
    controls: tuple[Size, ...] = ()
    text_tokens: int  # the most that an item has
    seen_pixels: int = 0  # of the controls, by the text encoder
    distinct: int = 1  # pictures or clips to encode
    shapes: int = 1  # how many buckets of the dataset this one stands for
    count: float = 1  # items an epoch; for a preview, passes through the transformer

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    @property
    def tokens(self) -> int:
        return (((self.frames - 1) // 4 + 1) * self.pixels + sum(map(math.prod, self.controls))) // 256

    def padded(self) -> "Bucket":
        return replace(self, text_tokens=padded_length(self.tokens, self.text_tokens))


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Model
    process: ProcessConfig
    architecture: Architecture
    buckets: Sequence[Bucket]
    previews: Sequence[Bucket]
    steps_left: int
    recovery: tuple[str, str] | None = None  # a qtype, and an adapter that was made for these very weights
    precision: str | None = None  # that it has trained at so far
    small_encoders: bool = False  # a test model's, which count as nothing
    compile_cached: bool = False

    @property
    def itemsize(self) -> int:
        return 4 if self.process.train.dtype == "fp32" else 2

    @property
    def has_ragged_text(self) -> bool:
        """Whether the text has as many tokens as its caption. Other families' has a fixed length."""
        return self.model.family == "qwen"

    @property
    def block_parameters(self) -> int:
        """Count the frozen weights in the blocks of the experts that are loaded."""
        return len(self.experts) * sum(layer.size for _, block in self.architecture.blocks for layer in block.layers)

    @property
    def trained(self) -> list[Expert]:
        return trained_experts(self.model, self.process)

    @property
    def experts(self) -> Sequence[Expert]:
        """Those that are loaded. A preview passes through all."""
        return self.model.experts if self.previews else self.trained

    @property
    def preview_rounds(self) -> int:
        every, is_fresh = self.process.sample.sample_every, self.steps_left == self.process.train.steps
        first = is_fresh and not self.process.train.skip_first_sample
        of_pick = self.process.validation is not None
        return first + of_pick + (math.ceil(self.steps_left / every) if every else 1)

    def at_most(self, resolution: int, frames: int) -> "Workload":
        """Roughly as it would be with these settings."""

        def shrunk(bucket: Bucket) -> Bucket:
            size = bucket_size(bucket.size, resolution, self.model.side_multiple)
            controls = tuple(size if control == bucket.size else control for control in bucket.controls)
            return replace(bucket, size=size, frames=min(frames, bucket.frames), controls=controls)

        return replace(self, buckets=[*map(shrunk, self.buckets)], previews=[*map(shrunk, self.previews)])

    def sizes(self) -> list[Bucket]:
        """The buckets, smallest first, with those of nearly one size merged into the largest of them."""
        ordered = sorted(self.buckets, key=lambda bucket: -bucket.tokens)
        ratio = max(1.02, (ordered[0].tokens / ordered[-1].tokens) ** (1 / (_MOST_SIZES - 1)))
        merged: list[Bucket] = []
        for bucket in ordered:
            if merged and bucket.tokens * ratio > (last := merged[-1]).tokens:
                text = max(last.text_tokens, bucket.text_tokens)
                merged[-1] = replace(
                    last,
                    text_tokens=text,
                    distinct=last.distinct + bucket.distinct,
                    shapes=last.shapes + bucket.shapes,
                    count=last.count + bucket.count,
                )
            else:
                merged.append(bucket)
        return merged[::-1]


def bucket_of(
    model: Model, process: ProcessConfig, size: Size, frames: int, controls: Iterable[Size], caption: str
) -> Bucket:
    pairs = [control_sizes(model, each, size, process.model.model_kwargs.match_target_res) for each in controls]
    seen = sum(math.prod(for_text) for _, for_text in pairs)
    text = 512
    if model.family == "qwen":
        # With no tokenizer at hand: English takes about four bytes a token, and Chinese three.
        text = math.ceil(len(caption.encode(errors="replace")) / 2) + 8
        text = (
            text + sum(math.ceil(w / 28) * math.ceil(h / 28) + 8 for _, (w, h) in pairs) if pairs else min(text, 1024)
        )
    return Bucket(
        size=size, frames=frames, controls=tuple(pair[0] for pair in pairs), text_tokens=text, seen_pixels=seen
    )


def dataset_buckets(model: Model, process: ProcessConfig, datasets: Sequence[ScannedDataset]) -> list[Bucket]:
    longest: dict[_Shape, str] = {}
    uses: dict[_Shape, list[int]] = collections.defaultdict(list)
    word = max(process.trigger_word, process.train.diff_output_preservation_class, key=len)
    for dataset in datasets:
        flips = (1 + dataset.settings.flip_x) * (1 + dataset.settings.flip_y)
        for item in dataset.items:
            caption = f"{word} {dataset.caption_of(item)}"
            for size in dataset.buckets_of(item, model):
                key = (size, len(item.frames) or 1, tuple(control.size for control in item.controls))
                longest[key] = max(longest.get(key, ""), caption, key=lambda text: len(text.encode(errors="replace")))
                uses[key] += [dataset.settings.num_repeats * item.repeats] * flips
    return [
        replace(bucket_of(model, process, *key, longest[key]), distinct=len(each), count=sum(each))
        for key, each in uses.items()
    ]


def usual_buckets(model: Model, process: ProcessConfig) -> list[Bucket]:
    """For a job whose dataset is not at hand: 20 square items at each resolution."""
    buckets = []
    for dataset in process.datasets:
        controls = len(dataset.control_folders) or min(1, model.max_controls)
        for resolution in dataset.resolution:
            size = (resolution // model.side_multiple * model.side_multiple,) * 2
            bucket = bucket_of(model, process, size, dataset.num_frames, [size] * controls, _USUAL_CAPTION)
            buckets.append(replace(bucket, distinct=_USUAL_PICTURES, count=_USUAL_PICTURES))
    return buckets


def preview_buckets(model: Model, process: ProcessConfig) -> list[Bucket]:
    def bucket(preview: PreviewRequest) -> Bucket:
        size, text = (preview.width, preview.height), max(preview.prompt, preview.negative, key=len)
        # A control's area hardly depends on its shape.
        plain = bucket_of(model, process, size, preview.frames, [size] * len(preview.controls), text)
        return replace(plain, count=preview.steps * (2 if model.family != "flux" and preview.guidance > 1 else 1))

    return [bucket(preview) for preview in previews_of(model, process)]
