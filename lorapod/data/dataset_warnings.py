"""Warnings about a dataset that can be trained, but perhaps not as its owner meant."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from lorapod.config.schema import DatasetConfig
from lorapod.core.advice import key_or_label, param_with_flag
from lorapod.core.notices import Notice, NoticeKind
from lorapod.core.redact import MASK
from lorapod.data.decode import DecodedItem
from lorapod.data.media.flaws import Flaw
from lorapod.models import Model
from lorapod.models.sizes import bucket_size

_MANY_TOKENS = 33_000  # Wan's own 81 frames at 480p make 32,760
_HASH_TOLERANCE = 6  # of 255, in any of the 8x8 cells
_MOST_COMPARED = 50
_MOST_REASONS = 10
_SIDE_FOLDER = re.compile(r"(.*/)?(masks?|controls?|reg|regulari[sz]ation|samples?|thumbnails?)/", re.IGNORECASE)


def name_some(names: Sequence[str], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    listed = ", ".join(names[:most])
    if len(names) <= most:
        return listed
    return f"{listed} and {len(names) - most:,} more"


def warnings_for(
    model: Model,
    dataset: DatasetConfig,
    checked: list[DecodedItem],
    skipped: Mapping[str, str],
    guessed: Mapping[str, str],
    masked: list[str],
) -> tuple[list[str], dict[str, list[str]]]:
    """Return the dataset's warnings, and by item name the notes that concern one item.

    `skipped` has the reason for each file that is left out, and `guessed` the encoding of each that is not Unicode.
    `masked` has the items whose captions held a secret.
    """
    duplicates = list(_duplicates(checked))
    findings = _findings(dataset, checked, duplicates, guessed)
    findings[f"A token, key or link's query in a caption is trained as {MASK}, so remove it"] = masked
    warnings = [
        *_left_out_warnings(skipped),
        *(f"{finding}: {name_some(subjects)}." for finding, subjects in findings.items() if subjects),
        *_clip_warnings(model, dataset, checked),
    ]

    # A finding lists an item by its own name, or by its caption file.
    item_names = {entry.item.name: entry.item.name for entry in checked}
    for entry in checked:
        caption_file = entry.item.caption_file
        if caption_file and caption_file in guessed:
            item_names[_with_encoding(caption_file, guessed)] = entry.item.name
    notes = {copy: [f"This image looks the same as {original}."] for original, copy in duplicates}
    for finding, subjects in findings.items():
        for subject in subjects:
            if subject in item_names:
                notes.setdefault(item_names[subject], []).append(f"{finding}.")
    return warnings, notes


def _left_out_warnings(skipped: Mapping[str, str]) -> Iterator[str]:
    names_by_reason = collections.defaultdict(list)
    for name, reason in sorted(skipped.items()):
        names_by_reason[reason].append(name)
    for reason, names in itertools.islice(names_by_reason.items(), _MOST_REASONS):
        yield Notice(NoticeKind.LEFT_OUT_FILES, f"Left out {name_some(names)}: {reason}.")


def _findings(
    dataset: DatasetConfig, checked: list[DecodedItem], duplicates: list[tuple[str, str]], guessed: Mapping[str, str]
) -> dict[str, list[str]]:
    """Map each thing that may be wrong to the files or folders that it is true of."""
    items = [entry.item for entry in checked]
    lowest = min(dataset.resolution)
    uses_masks = dataset.mask_path or dataset.alpha_mask or any(item.mask for item in items)
    side_folders = filter(None, (_SIDE_FOLDER.match(item.name) for item in items if not dataset.is_reg))
    return {
        "Duplicate images count more than once": [f"{first} and {second}" for first, second in duplicates],
        f"Images smaller than resolution {lowest} are not enlarged": [
            item.name for item in items if item.size[0] * item.size[1] < 0.9 * lowest**2
        ],
        "Images without a mask are learned in full": [item.name for item in items if uses_masks and not item.mask],
        "Blurred images teach the model to blur": [entry.item.name for entry in checked if entry.flaw is Flaw.BLURRED],
        "Nearly blank images show the model almost nothing": [
            entry.item.name for entry in checked if entry.flaw is Flaw.BLANK
        ],
        "Only the first frame of an animated image is trained": [
            entry.item.name for entry in checked if entry.animated
        ],
        "These folders are trained as ordinary images, despite their names": sorted(
            {match[0] for match in side_folders}
        ),
        "These folders are repeated because their names start with a number": sorted(
            {f"{item.name.rpartition('/')[0]} ({item.repeats} times)" for item in items if item.repeats > 1}
        ),
        "Captions that are not in UTF-8 may be misread, so check them or save them as UTF-8": [
            _with_encoding(file, guessed) for file in guessed
        ],
    }


def _with_encoding(file: str, guessed: Mapping[str, str]) -> str:
    return f"{file} (as {guessed[file]})"


def _clip_warnings(model: Model, dataset: DatasetConfig, checked: list[DecodedItem]) -> Iterator[str]:
    latent = model.spec.latent
    clips = [entry for entry in checked if entry.item.frames]
    frames = latent.fit_frames(dataset.num_frames)
    if not clips:
        return
    if frames != dataset.num_frames:
        yield (
            f"{key_or_label('num_frames')} {dataset.num_frames} became {frames}, because it must be a multiple of "
            f"{latent.temporal}, plus 1."
        )
    seconds = frames / dataset.fps
    long = [clip.item.name for clip in clips if clip.seconds > 2 * seconds]
    if long and not (dataset.shrink_video_to_frames or dataset.cut_videos):
        yield f"Only the first {seconds:.1f} s of a clip is trained, because cut_videos is false: {name_some(long)}."
    limit = dataset.max_clips_per_video
    thinned = {f"{clip.item.video} ({clip.windows_found:,} clips)" for clip in clips if clip.windows_found > limit}
    if thinned:
        yield (
            f"Only {limit:,} clips of a video are trained, from all over it: {name_some(sorted(thinned))}. For more, "
            "raise the dataset's max_clips_per_video."
        )
    short = [clip.item.name for clip in clips if len(clip.item.frames) < frames]
    if short:
        yield f"Clips and scenes under {seconds:.1f} s are trained with fewer than {frames} frames: {name_some(short)}."
    sizes = (bucket_size(clip.item.size, max(dataset.resolution), model.side_multiple) for clip in clips)
    tokens = max(latent.tokens(size, frames) for size in sizes)
    if tokens > _MANY_TOKENS:
        yield (
            f"The largest clips make {tokens:,} tokens, more than Wan's own 81 frames at 480p, and may not fit "
            f"on the GPU. Lower {param_with_flag('resolution')}, for example to 632, or "
            f"{param_with_flag('num_frames')}."
        )


def _duplicates(checked: list[DecodedItem]) -> Iterator[tuple[str, str]]:
    """Yield the names of an original and its copy, which may have been resized or saved again.

    For speed, pictures are filed by their mean colour, and compared only with those of about the same one.
    """
    by_colour: dict[tuple[int, ...], list[DecodedItem]] = collections.defaultdict(list)
    for entry in checked:
        if entry.item.frames or entry.item.controls:  # an edit's result may serve many pairs
            continue
        means = [sum(entry.thumbnail_hashes[0][channel::3]) / 64 for channel in range(3)]
        near_colours = itertools.product(*({_colour_bin(mean - 1), _colour_bin(mean + 1)} for mean in means))
        candidates = (other for colour in near_colours for other in by_colour.get(colour, [])[-_MOST_COMPARED:])
        original = next((other for other in candidates if _look_the_same(entry, other)), None)
        if original:
            yield original.item.name, entry.item.name
        else:
            by_colour[tuple(map(_colour_bin, means))].append(entry)


def _colour_bin(mean: float) -> int:
    return int(mean) // 8


def _look_the_same(first: DecodedItem, second: DecodedItem) -> bool:
    values = zip(first.thumbnail_hashes[0], second.thumbnail_hashes[0], strict=True)
    return all(abs(a - b) <= _HASH_TOLERANCE for a, b in values)
