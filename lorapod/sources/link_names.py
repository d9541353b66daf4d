"""The names under which the files of a list of links are saved.

A file is named after its link's index. So the names never clash, keep the list's order, stay the same when the links
are signed again, and show no part of a link.
"""

import collections
import posixpath
from collections.abc import Sequence
from urllib.parse import unquote

from lorapod.core.urls import without_query
from lorapod.data.listing import KNOWN_SUFFIXES
from lorapod.data.walk import folded

_CAPTION_SUFFIXES = (".txt", ".caption")
_UNKNOWN_SUFFIX = ".image"  # The scan reads such a file by its content, and reports it if it is no picture or clip.


def file_names(links: Sequence[str], dataset: int) -> list[str]:
    """Return a name for each link. A caption gets its picture's. `dataset` is the list's index among the datasets."""
    prefix = f"dataset{dataset}-link" if dataset else "link"
    paths = [folded(unquote(without_query(link))) for link in links]
    pictures = _pictures_of_captions(paths)
    names = []
    for index, path in enumerate(paths):
        suffix = ".txt" if path.endswith(_CAPTION_SUFFIXES) else _known_suffix(path) or _UNKNOWN_SUFFIX
        names.append(f"{prefix}-{pictures.get(index, index):04}{suffix}")
    return names


def _known_suffix(path: str) -> str | None:
    suffix = posixpath.splitext(path)[1]
    return suffix if suffix in KNOWN_SUFFIXES else None


def _pictures_of_captions(paths: list[str]) -> dict[int, int]:
    """Map each caption's index to its picture's. No picture gets two captions."""
    captions = {
        index: posixpath.splitext(path)[0] for index, path in enumerate(paths) if path.endswith(_CAPTION_SUFFIXES)
    }
    free = set(range(len(paths))) - captions.keys()
    matches: dict[int, int] = {}
    for key_of in (str, posixpath.basename):  # A picture in the caption's own folder comes first.
        by_name = collections.defaultdict(set)
        for picture in free:
            by_name[key_of(paths[picture])].add(picture)
            by_name[key_of(posixpath.splitext(paths[picture])[0])].add(picture)
        for caption, stem in captions.items():
            candidates = by_name[key_of(stem)] & free
            if candidates and caption not in matches:
                matches[caption] = _nearest(caption, candidates)
                free.remove(matches[caption])
    for caption in captions.keys() - matches.keys():
        if caption - 1 in free and not _known_suffix(paths[caption - 1]):  # That link has no file name to match.
            matches[caption] = caption - 1
    return matches


def _nearest(caption: int, pictures: set[int]) -> int:
    """Return the picture that is closest to the caption in the list. Of two, the earlier one wins."""
    return min(pictures, key=lambda picture: (abs(picture - caption), picture))
