"""Decoding a caption file, in whatever encoding a Windows or Mac program saved it."""

import codecs
import re
import threading
import unicodedata

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
_PLAIN_ASCII = re.compile(rb"[\t\r\n -~]*")
_DETECTING = threading.Lock()  # chardet's models take 30 MB, and threads that start together would each load them.
_DOS_END_OF_FILE = "\x1a"
# What Notepad and Excel write, on Windows and on a Mac. With more candidates, more short captions would be misread.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac_roman"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
)


def decode_text(data: bytes) -> tuple[str, str | None]:
    """Return the text, with plain newlines and in one Unicode form, and the name of its code page if it has one.

    A code page is a guess, and can be wrong for a short text. Raises ValueError if the data is not text.
    """
    encoding = "ascii" if _PLAIN_ASCII.fullmatch(data) else _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise ValueError("it is not text") from None
    text = text.replace("\0", "").rstrip(_DOS_END_OF_FILE).replace("\ufeff", "")
    if _CONTROL_CHARACTER.search(text):
        raise ValueError("it is not text")
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text))
    is_certain = encoding.startswith(("utf", "ascii"))
    return text, None if is_certain else encoding


def _detect_encoding(data: bytes) -> str:
    import chardet

    with _DETECTING:
        detected = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=max(1, len(data)))
    # chardet names no encoding for data with a stray NUL or control character, which may still be UTF-8.
    return codecs.lookup(detected["encoding"] or "utf-8").name
