"""The scores on real photos: a folder with one subfolder for each subject."""

import io
import statistics
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.learning import Finding
from lorapod.data.media import images
from lorapod.formats.scores import COPY
from lorapod_trainer.scoring.encoder import Features, ImageEncoder
from lorapod_trainer.scoring.measures import copying, likeness
from lorapod_trainer.scoring.references import read_pictures

_MIN_SHARE = 0.9
_COPY_SIDE = 768  # about a preview's


def findings(folder: Path, encoder: ImageEncoder) -> Iterator[Finding]:
    """Each photo in turn plays a preview, and the subject's other photos are its references."""
    paths = {
        subject.name: sorted(path for path in subject.iterdir() if path.suffix.lower() in images.SUFFIXES)
        for subject in sorted(folder.glob("*/"))
    }
    photos = {name: [encoder.encode(picture) for picture in read_pictures(own)] for name, own in paths.items()}
    yield f"{sum(map(len, photos.values()))} photos of {len(photos)} subjects", True
    yield from _subjects(photos)

    others = [copying(photo, references) for own in photos.values() for photo, references in _each_left_out(own)]
    share = statistics.fmean(score < COPY for score in others)
    yield f"Another photo of the subject is not taken for a copy: {share:.1%}", share >= _MIN_SHARE
    found: dict[str, list[bool]] = {}
    for name, own in paths.items():
        for kind, copy in _copies_of(own[0]).items():
            found.setdefault(kind, []).append(copying(encoder.encode(copy), photos[name]) >= COPY)
    for kind, results in found.items():
        yield f"A {kind} copy is found: {sum(results)} of {len(results)}", statistics.fmean(results) >= _MIN_SHARE


def _subjects(photos: dict[str, list[Features]]) -> Iterator[Finding]:
    wins: dict[bool, list[bool]] = {False: [], True: []}  # by whether the other subject is of the same class
    for name, own in photos.items():
        for number, (photo, references) in enumerate(_each_left_out(own)):
            own_likeness = likeness(photo, references)
            for other_name, rivals in photos.items():
                if other_name != name:
                    is_higher = own_likeness > likeness(rivals[number % len(rivals)], references)
                    wins[_class_of(other_name) == _class_of(name)].append(is_higher)
    for is_same_class, results in wins.items():
        if results:
            rival = "of the same class" if is_same_class else "of another class"
            share = statistics.fmean(results)
            yield f"The subject scores above one {rival}: {share:.1%} of {len(results)} pairs", share >= _MIN_SHARE


def _each_left_out(photos: list[Features]) -> Iterator[tuple[Features, list[Features]]]:
    for photo in photos:
        yield photo, [other for other in photos if other is not photo]


def _class_of(name: str) -> str:
    """Take a subject's class from the last word of its folder's name: "dog2" is a dog, and "duck_toy" a toy."""
    return name.rstrip("0123456789").rpartition("_")[2]


def _copies_of(path: Path) -> dict[str, Image.Image]:
    picture = ImageOps.contain(images.read_image(path, enough=(_COPY_SIDE, _COPY_SIDE)), (_COPY_SIDE, _COPY_SIDE))
    width, height = picture.size
    file = io.BytesIO()
    picture.save(file, "jpeg", quality=50)
    return {
        "re-encoded": Image.open(file),
        "cropped": picture.crop((0.07 * width, 0.03 * height, 0.97 * width, 0.93 * height)),
        "mirrored": ImageOps.mirror(picture),
    }
