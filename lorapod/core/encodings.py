"""Text in whatever encoding a Windows or Mac program saved it."""

import codecs
import re
import unicodedata

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_LATIN = ("cp1252", "mac_roman", "cp1250", "cp1254")
_LATIN_DOS = ("cp850", "cp852", "cp1252")
_OTHER_SCRIPTS = ("cp932", "gb18030", "cp950", "cp949", "cp1251", "cp1253", "cp1255", "cp1256", "cp874")
_WESTERN = "àáâãäåæçèéêëìíîïñòóôõöøùúûüßœ"
_CENTRAL = "ąćęłńśźżčďěňřšťůžőűýăşţğ\u0131"
_ELISION = re.compile(r"(?<=\w)\u2019(?=(s|t|d|m|re|ve|ll)\b)|(?<=\b[cdjlmnst])\u2019(?=\w)", re.IGNORECASE)
_SAMPLE_BYTES = 20_000


def decode_text(data: bytes, *, compose: bool = True) -> tuple[str, str | None]:
    """The text with plain newlines, in one Unicode form if `compose`, and the encoding if it was guessed.

    Raises ValueError for what is not text.
    """
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), None)
    # UTF-16 with no byte-order mark has a NUL in every other place, at least for its spaces. A stray one is not that.
    odd, even = (data.rstrip(b"\0")[start::2].count(0) for start in (1, 0))
    if encoding is None and len(data) % 2 == 0 and abs(odd - even) >= max(2, len(data) // 24):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    encoding = encoding or guess_encoding(data)
    text = data.decode(encoding).replace("\0", "").rstrip("\x1a").replace("\ufeff", "")
    if re.search(r"[\x00-\x08\x0e-\x1a]", text):
        raise ValueError("it is not text")
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text) if compose else text)
    return text, None if encoding.startswith("utf") else encoding


def guess_encoding(data: bytes, *, dos: bool = False) -> str:
    """An encoding that decodes `data`. With `dos`, the code pages of zip entry names are the likely ones."""
    if _decodes(data, "utf-8"):
        return "utf-8"
    sample = data[:_SAMPLE_BYTES]
    latin = [name for name in (_LATIN_DOS if dos else _LATIN) if _decodes(data, name)]
    best = max(latin, key=lambda name: _plausibility(sample.decode(name)))
    # Latin text has its accents one or two at a time; other scripts come in runs.
    high = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if _plausibility(sample.decode(best)) > 0 and sum(n for n in high if n > 2) <= sum(high) / 2:
        return best
    others = [name for name in (*(("cp866",) if dos else ()), *_OTHER_SCRIPTS) if _decodes(data, name)]
    return _other_script(sample, others) or best


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def _plausibility(text: str) -> float:
    """How much the characters beyond ASCII look like those of European prose. A caption has only a few,
    which is too few for the statistics of a general detector."""
    score = 4.0 * len(_ELISION.findall(text))
    for match in re.finditer(r"[^\x00-\x7f]", text):
        char, before, after = match[0], text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1]
        if char.lower() in _WESTERN + _CENTRAL:
            in_word = before.isalpha() or after.isalpha() or char in "àéèå"
            misplaced = (char.isupper() and before.islower()) or not in_word
            score += -2 if misplaced else (2 if char.lower() in _WESTERN else 1.5) - char.isupper()
        elif char in "\u201c\u2018\u201e«¿¡£€":
            score += -2 if before.isalpha() or (before.isdigit() and char != "€") else 2
        elif char in "\u201d\u2019»…°©®™\xa0":
            score += -1 if after.isalpha() and char not in "°\xa0" else 2
        else:
            score += (
                2 if char in "\u2013\u2014•" or (char in "\xd7½¼¾²³µªº±§" and not (before + after).isalpha()) else -2
            )
    return score


def _other_script(sample: bytes, candidates: list[str]) -> str | None:
    import charset_normalizer

    # Common Chinese characters in GBK are all valid Korean too, but there half of them would be hanja.
    if "cp949" in candidates and re.search("[\u4e00-\u9fff]", sample.decode("cp949", "ignore")):
        candidates = [name for name in candidates if name != "cp949"]
    # Only the words beyond ASCII, and repeated, as the detector needs a few dozen letters.
    words = b" ".join(re.findall(rb"[\x80-\xff][\x40-\xff]*", sample)) + b" "
    found = charset_normalizer.from_bytes(words * (1 + 200 // len(words)), cp_isolation=candidates).best()
    return found.encoding if found and candidates else None
