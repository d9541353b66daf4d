"""The encoding of a zip's names. Without the UTF-8 flag, it is UTF-8 (macOS) or the code page of a Windows machine.

A few short names are too little for a statistical guess, so other evidence comes first.
"""

import contextlib
import itertools
import re
import unicodedata
import zipfile

from lorapod.data.captions.text import decode_text
from lorapod.data.walk import composed, stem_of

_UTF8_FLAG = 0x800
_ENCODINGS = ("utf-8", "cp437", "cp850", "cp852", "cp866", "cp874", "cp932", "cp949", "gb18030", "big5hkscs")
# Text in each of these code pages that has only punctuation, kana and the characters of everyday use.
_EVERYDAY = {
    "gb18030": rb"[\xa1\xa3\xb0-\xd7][\xa1-\xfe]",
    "big5hkscs": rb"[\xa1\xa4-\xc5][\x40-\x7e\xa1-\xfe]|\xc6[\x40-\x7e]",
    "cp949": rb"[\xa1\xa3\xb0-\xc8][\xa1-\xfe]",
    "cp932": rb"[\x81-\x83\x88-\x98][\x40-\xfc]",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".toml")
_MOST_TABLES = 8
_TABLE_BYTES = 2**18  # the start of a table is enough
_MOST_NAMES = 500


def name_encoding(archive: zipfile.ZipFile) -> str | None:
    """Return the encoding of the names that lack the UTF-8 flag, or None if they are all ASCII.

    All names get the same encoding, so a picture and its caption keep the same name even if it is the wrong one.
    """
    unflagged = [entry.orig_filename for entry in archive.infolist() if not entry.flag_bits & _UTF8_FLAG]
    raw_names = "\n".join(name for name in unflagged if not name.isascii()).encode("cp437")  # as zipfile decoded them
    if not raw_names:
        return None
    readings = {}
    for encoding in _ENCODINGS:
        with contextlib.suppress(UnicodeDecodeError):
            readings[encoding] = composed(raw_names.decode(encoding))

    tables = _text_of_tables(archive)
    mentions = {encoding: _count_mentions(names, tables) for encoding, names in readings.items()}
    candidates = [encoding for encoding in readings if mentions[encoding] == max(mentions.values())]
    likely = [encoding for encoding in candidates if _is_likely(encoding, raw_names, readings[encoding])]
    if "utf-8" in likely or ("utf-8" in candidates and _EVERYDAY.keys().isdisjoint(likely)):
        return "utf-8"
    if len(likely or candidates) == 1:
        return (likely or candidates)[0]
    import chardet  # slow to import, and most archives do not need it

    choices = likely or candidates
    guess = chardet.detect(raw_names, max_bytes=len(raw_names), include_encodings=choices, no_match_encoding=choices[0])
    return guess["encoding"] or choices[0]


def _text_of_tables(archive: zipfile.ZipFile) -> str:
    """Return the start of the archive's caption tables, which spell the names as they were meant."""
    tables = (
        entry
        for entry in archive.infolist()
        if entry.filename.lower().endswith(_TABLE_SUFFIXES)
        and entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # other methods have no bound on memory
    )
    texts = []
    for entry in sorted(tables, key=lambda entry: -entry.file_size)[:_MOST_TABLES]:
        # A password raises RuntimeError, and is reported when the archive is unpacked.
        with contextlib.suppress(RuntimeError, ValueError), archive.open(entry) as file:
            data = file.read(_TABLE_BYTES)
            if len(data) == _TABLE_BYTES:  # It may end inside a character.
                data = data[: max(data.rfind(b"\n"), data.rfind(b","))]
            texts.append(decode_text(data)[0])
    # JSON may write a character as an escape.
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), "\n".join(texts))


def _count_mentions(names: str, text: str) -> int:
    parts = dict.fromkeys(stem_of(part) for part in re.split(r"[\n/\\]", names) if not part.isascii())
    return sum(part in text for part in itertools.islice(parts, _MOST_NAMES))


def _is_likely(encoding: str, raw_names: bytes, names: str) -> bool:
    """Tell whether people would write the names that an encoding gives."""
    if encoding in _EVERYDAY:
        rare = re.sub(rb"[\x00-\x7f]|" + _EVERYDAY[encoding], b"", raw_names)
        return len(rare) <= sum(byte > 0x7F for byte in raw_names) // 10
    if encoding == "utf-8":
        # Chinese code pages often give valid UTF-8: letters of two bytes, from a jumble of alphabets.
        runs = re.findall(r"[\x80-\u07ff]{2,}", names)
        is_jumbled = any(len(_alphabets(run)) > 1 for run in runs)
        return not (is_jumbled and max(names) <= "\u07ff")
    words = re.findall(r"[^\W\d_]+", names)
    draws_boxes = re.search(r"[\u2190-\u25ff]", names)  # as DOS code pages do with the bytes that have no letter
    return not draws_boxes and all(len(_alphabets(word)) == 1 for word in words)


def _alphabets(text: str) -> set[str]:
    """Return the alphabets of a text's letters, such as LATIN and GREEK. Unassigned characters count as one more."""
    letters = (char for char in text if unicodedata.category(char) in ("Lu", "Ll", "Lo", "Cn"))
    return {unicodedata.name(char, "?").split()[0] for char in letters}
