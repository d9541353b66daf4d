"""Finding edit pairs by the words in their names, such as `x_before` and `x_after`, or `input/x` and `output/x`."""

import collections
import functools
import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lorapod.data.walk import folded, stem_of

# Each naming has the words for a control, and the words for its target.
_NAMINGS = (
    ("before|controls?|ctrl|references?|refs?", "after|targets?"),
    ("start", "end"),
    (
        "inputs?|originals?|orig|sources?|src|unedited",
        "outputs?|targets?|tgt|results?|edited|edits?|retouched|after|dst|dest",
    ),
    ("conditioning(?:[ _-]images)?|conditions?|cond|controls?", "images?|img|targets?"),
)
_LETTERS = ("a|traina", "b|trainb")  # as in pix2pix. Plain photos have such names too.
# The words that mark one side when the other side has the bare name, as in `x` and `x-Edit`.
_TARGET_ALONE = "edited|edits?|retouched|after|end|targets?|outputs?|results?"
_CONTROL_ALONE = "before|controls?|ctrl|condlabel|start|originals?|orig|inputs?|sources?"
_ANY_CONTROL = "|".join(control for control, _ in _NAMINGS)
_ANY_TARGET = "|".join(target for _, target in _NAMINGS[:-1])
_WORD = "\0"  # stands for the word in a key
_NO_NUMBER = -1


@dataclass
class NamedPairs:
    controls: dict[str, list[str]] = field(default_factory=dict)  # by target, in order
    clashes: dict[str, tuple[str, str]] = field(default_factory=dict)  # a target's two files for the same control
    lone_controls: list[str] = field(default_factory=list)  # named as controls are, but without a target
    marks_both_sides: bool = True

    @property
    def paired(self) -> set[str]:
        return {*self.controls, *(name for names in self.controls.values() for name in names)}

    def add(self, target: str, numbered: Sequence[tuple[int, str]]) -> None:
        numbered = sorted(set(numbered))
        self.controls[target] = [name for _, name in numbered]
        by_number: dict[int, str] = {}
        for number, name in numbered:
            if by_number.setdefault(number, name) != name:
                self.clashes[target] = by_number[number], name


def find_pairs(names: Sequence[str], *, must_be_pairs: bool) -> NamedPairs:
    """Pair pictures by their names. If they `must_be_pairs`, namings that plain photos often have count too."""
    pairs = NamedPairs()
    left = list(names)
    words_in_use = []
    namings = (*_NAMINGS, _LETTERS) if must_be_pairs else _NAMINGS
    for to_stem, (control_words, target_words) in itertools.product((stem_of, _with_bare_file_name), namings):
        if _pair_marked({name: to_stem(name) for name in left}, control_words, target_words, pairs):
            words_in_use.append(control_words)
            paired = pairs.paired
            left = [name for name in left if name not in paired]
    count = len(pairs.controls)
    _pair_with_bare_names(left, pairs, in_folders=must_be_pairs)
    pairs.marks_both_sides = len(pairs.controls) == count
    control_word = _word("|".join(words_in_use) or _ANY_CONTROL)
    paired = pairs.paired
    pairs.lone_controls = [name for name in left if name not in paired and control_word.search(stem_of(name))]
    return pairs


def bare_stem(name: str) -> str:
    """Return a relative stem without the words that mark its side: `x` for `x_after.png` and for `x/before.png`."""
    stem = stem_of(name)
    for pattern in _affixes(f"{_ANY_CONTROL}|{_ANY_TARGET}|condlabel|masklabel", in_folders=True):
        stem = pattern.sub("", stem, count=1) or stem
    return stem


def caption_aliases(target: str) -> list[str]:
    """Return other names that a pair's caption may have been written for, each as a picture's."""
    folder = posixpath.dirname(target)
    stems = [bare_stem(target), re.sub(r"(?i)[ _.-]b$", "", stem_of(target))]
    stems += [posixpath.join(folder, stem) for stem in ("caption", "prompt", "instruction", posixpath.basename(folder))]
    return [f"{stem}.png" for stem in stems]


def _with_bare_file_name(name: str) -> str:
    """Return a relative stem in which only the folders mark the side: `edited/x` for `edited/x-Edit.jpg`."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, bare_stem(file))


@functools.cache
def _word(words: str, *, numbered: bool = False) -> re.Pattern[str]:
    """Match one of the words, unless it is part of a longer one. Group 1 is the digit after a `numbered` word."""
    start = r"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z][a-z]))"
    end = r"[ _-]?(\d)(?![^\W_])" if numbered else r"(?![^\W\d_])"
    return re.compile(rf"{start}(?i:{words}){end}")


def _keys(stem: str, word: re.Pattern[str]) -> Iterator[tuple[str, int]]:
    """Yield the stem with a placeholder for the word, at each of its places and then at all, with its number."""
    matches = list(word.finditer(stem))
    for match in matches:
        yield folded(stem[: match.start()] + _WORD + stem[match.end() :]), int(match[1]) if word.groups else _NO_NUMBER
    if len(matches) > 1 and not word.groups:
        yield folded(word.sub(_WORD, stem)), _NO_NUMBER


def _pair_marked(stems: Mapping[str, str], control_words: str, target_words: str, pairs: NamedPairs) -> bool:
    """Add the pairs whose stems differ only in these words, and return whether there were any."""
    plain: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    numbered: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    for name, stem in stems.items():
        for index, word in ((plain, _word(control_words)), (numbered, _word(control_words, numbered=True))):
            for key, number in _keys(stem, word):
                index[key].append((number, name))
    if not plain:
        return False
    keys_by_target = {name: [key for key, _ in _keys(stem, _word(target_words))] for name, stem in stems.items()}
    # In `before_1` beside `after_1`, the number is the pair's, and does not count the controls.
    taken = {name for keys in keys_by_target.values() for key in keys for _, name in plain.get(key, ())}
    count = len(pairs.controls)
    for target, keys in keys_by_target.items():
        controls = [entry for key in keys for entry in plain.get(key, ())]
        controls += [entry for key in keys for entry in numbered.get(key, ()) if entry[1] not in taken]
        if controls and target not in taken:
            pairs.add(target, controls)
    return len(pairs.controls) > count


@functools.cache
def _affixes(words: str, *, in_folders: bool) -> list[re.Pattern[str]]:
    """Match a word with its separator at the end of a stem, at the start of one, or as a folder."""
    patterns = [
        rf"(?<=[^ _./-])[ _.-]+\(?(?:{words})(?:[ _-]?(\d))?\)?$",
        rf"(?<![^/])(?:{words})()[ _-]+(?=[^/]+$)",
    ]
    if in_folders:
        patterns += [rf"(?<![^/])(?:{words})[ _-]?(\d)?/", rf"/(?:{words})()$"]
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


def _pair_with_bare_names(names: Sequence[str], pairs: NamedPairs, *, in_folders: bool) -> None:
    """Add the pairs of which only one side is marked."""
    by_stem = collections.defaultdict(list)
    for name in names:
        by_stem[folded(stem_of(name))].append(name)

    def bare_partners(name: str, words: str) -> tuple[int, list[str]]:
        stem = stem_of(name)
        for pattern in _affixes(words, in_folders=in_folders):
            match = pattern.search(stem)
            partners = by_stem.get(folded(stem[: match.start()] + stem[match.end() :])) if match else None
            if match and partners:
                return int(match[1] or _NO_NUMBER), partners
        return _NO_NUMBER, []

    controls = collections.defaultdict(list)
    for name in names:
        _, originals = bare_partners(name, _TARGET_ALONE)
        number, targets = bare_partners(name, _CONTROL_ALONE)
        for original in originals:
            controls[name].append((_NO_NUMBER, original))
        for target in targets:
            controls[target].append((number, name))
    for target, numbered in controls.items():
        pairs.add(target, numbered)
