"""Naming what a file really is, when it has the name of a picture or a clip but cannot be decoded."""

from pathlib import Path

# How a file starts, in lower case -> what finishes the sentence "<file> ...".
_CAUSES = {
    (b"<!doctype html", b"<html"): "is a web page, which a failed download leaves: download it again",
    (b"version https://git-lfs",): "is only a pointer of Git LFS: run `git lfs pull`",
    (b"\xff\x0a", b"\0\0\0\x0cjxl "): "is a JPEG XL image, which is not supported: export it as PNG",
}


def cause_of(path: Path) -> str | None:
    """Finish the sentence "<file> ...", or return None if the file's first bytes do not show the cause."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
        size = path.stat().st_size
    except OSError:
        return None
    if not head:
        return "is empty: copy or download it again"
    if head[8:12] == b"WEBP" and size < 8 + int.from_bytes(head[4:8], "little"):
        return "is cut off: copy or download it again"
    return next((cause for starts, cause in _CAUSES.items() if head.lstrip().lower().startswith(starts)), None)
