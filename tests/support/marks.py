"""Marked photos and captions, and a search for them that uses none of our code."""

import base64
import contextlib
import io
import zipfile

import numpy as np
from PIL import Image

CAPTION = "a mole shaped like Zanzibar"


def marked_photos(folder):
    """Write two photos of noise with the marked caption. Return byte strings that no other file has."""
    folder.mkdir(parents=True, exist_ok=True)
    marks = [CAPTION.encode()]
    for number in range(2):
        path = folder / f"{number}.png"
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
        path.with_suffix(".txt").write_text(CAPTION)
        marks.append(path.read_bytes()[1000:1060])  # of the pixels, which a copy without metadata has too
    return marks


def has_mark(content, marks):
    """Look for the marks as they are, in base64 at each alignment, and inside a zip."""
    forms = [*marks, *(base64.b64encode(b"." * shift + mark)[4:-4] for mark in marks for shift in range(3))]
    if any(form in content for form in forms):
        return True
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        return any(has_mark(archive.read(name), marks) for name in archive.namelist())
    return False


def files_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def marked_files(folder, marks):
    return [name for name in files_under(folder) if has_mark((folder / name).read_bytes(), marks)]
