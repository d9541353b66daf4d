"""Warnings about a dataset that can be trained, but perhaps not as its owner meant."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from lorapod.config.schema import DatasetConfig
from lorapod.core.notices import Notice, NoticeKind
from lorapod.data.decode import DecodedItem
from lorapod.models import Model
from lorapod.models.sizes import bucket_size

_MANY_TOKENS = 33_000  # Wan's own 81 frames at 480p make 32,760
_LIKENESS_SLACK = 6  # of 255, in any of the 8x8 cells
_MOST_COMPARED = 50
_SIDE_FOLDER = re.compile(r"(.*/)?(masks?|controls?|reg|regulari[sz]ation|samples?|thumbnails?)/", re.IGNORECASE)


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def advise(
    model: Model,
    dataset: DatasetConfig,
    checked: list[DecodedItem],
    skipped: Mapping[str, str],
    guessed: Mapping[str, str],
) -> tuple[list[str], dict[str, list[str]]]:
    """The warnings, and by item those that concern it."""
    items, lowest = [entry.item for entry in checked], min(dataset.resolution)
    twins = list(_duplicates(checked))
    left_out = collections.defaultdict(list)
    for name, reason in sorted(skipped.items()):
        left_out[reason].append(name)
    found: list[str] = [
        Notice(NoticeKind.LEFT_OUT_FILES, f"Left out {some(names)}: {reason}.")
        for reason, names in itertools.islice(left_out.items(), 10)
    ]
    about = {
        "These look the same, so they count more than once": [f"{first} and {second}" for first, second in twins],
        f"Smaller than resolution {lowest}, and not enlarged": [
            item.name for item in items if item.size[0] * item.size[1] < 0.9 * lowest**2
        ],
        "No mask, so they are learned whole": [
            item.name for item in items if (dataset.mask_path or dataset.alpha_mask) and not item.mask
        ],
        "Animated, but only the first frame is trained": [entry.item.name for entry in checked if entry.animated],
        "Trained like any other pictures, which their folders' names do not suggest": sorted(
            {match[0] for item in items if (match := _SIDE_FOLDER.match(item.name))}
        ),
        "Repeated as their folders' names say": sorted(
            {f"{item.name.rpartition('/')[0]} ({item.repeats} times)" for item in items if item.repeats > 1}
        ),
        "Not in UTF-8, so check that they were read correctly": [f"{n} (as {e})" for n, e in guessed.items()],
    }
    found += [f"{what}: {some(names)}." for what, names in about.items() if names]
    notes = collections.defaultdict(list, {second: [f"Looks the same as {first}."] for first, second in twins})
    named = {item.name: item.name for item in items}
    named |= {f"{item.caption_file} (as {guessed.get(item.caption_file or '')})": item.name for item in items}
    for what, names in about.items():
        for name in filter(None, map(named.get, names)):
            notes[name].append(f"{what}.")
    return found + list(_about_clips(model, dataset, checked)), dict(notes)


def _about_clips(model: Model, dataset: DatasetConfig, checked: list[DecodedItem]) -> Iterator[str]:
    latent = model.spec.latent
    clips = [entry for entry in checked if entry.item.frames]
    frames = latent.fit_frames(dataset.num_frames)
    if not clips:
        return
    if frames != dataset.num_frames:
        yield f"num_frames {dataset.num_frames} became {frames}, as clips must have {latent.temporal}n+1 frames."
    seconds = frames / dataset.fps
    if not dataset.shrink_video_to_frames and (long := [c.item.name for c in clips if c.seconds > 2 * seconds]):
        yield f"Only the first {seconds:.1f} s of a clip is trained, so cut these into shots: {some(long)}."
    sizes = (bucket_size(clip.item.size, max(dataset.resolution), model.side_multiple) for clip in clips)
    tokens = max(latent.tokens(size, frames) for size in sizes)
    if tokens > _MANY_TOKENS:
        yield (
            f"The largest clips make {tokens:,} tokens, more than Wan's own 81 frames at 480p, and may not fit "
            "the card: lower resolution, to 632 say, or num_frames."
        )


def _duplicates(checked: list[DecodedItem]) -> Iterator[tuple[str, str]]:
    """Copies, also resized or saved again. Only pictures of about the same mean colour are compared."""
    seen: dict[tuple[int, ...], list[tuple[bytes, str]]] = collections.defaultdict(list)
    for entry in checked:
        if entry.item.frames or entry.item.controls:  # an edit's result may serve many pairs
            continue
        likeness = entry.likenesses[0]
        means = [sum(likeness[channel::3]) / 64 for channel in range(3)]
        cells = itertools.product(*({int(mean - 1) // 8, int(mean + 1) // 8} for mean in means))
        for other, name in (pair for cell in cells for pair in seen.get(cell, [])[-_MOST_COMPARED:]):
            if all(abs(a - b) <= _LIKENESS_SLACK for a, b in zip(likeness, other, strict=True)):
                yield name, entry.item.name
                break
        else:
            seen[tuple(int(mean) // 8 for mean in means)].append((likeness, entry.item.name))
