"""The meaning of a value that a person has typed into a settings file.

YAML guesses a type from the spelling alone, so that the name 007 becomes 7 and 0500 steps become 320. Here the key
decides whether a value is text, and every number is decimal. A value with two likely meanings is refused.
"""

import json
import re
from typing import Any

from lorapod.core.errors import JobError

_PATH_KEY = re.compile(
    r"(\w+_)?paths?(_\d)?|ctrl_img(_\d)?|training_folder|log_dir|store|source|datasets|loras|from_lora|score_model"
    r"|manifest"
)
_PROSE_KEY = re.compile(r"(sample_)?prompts?|neg|default_caption|diff_output_preservation_class")
_WORD_KEY = re.compile(
    r"(\w+_)?name|trigger_word|version|caption_ext|\w+_if_contains|hf_repo_id|dataset_files"
    r"|env|gpu|image|template|registry|network_volume|start_command"
)
_TEXT_SECTIONS = ("env", "dataset_files", "model_paths")  # Their keys are the user's own, and every value is text.
_WHOLE_NUMBER_KEY = re.compile(
    r"(\w+_)?(steps?|every|seed|size|rank|repeats|frames|count|tokens|iters|keep|gb|accumulation|processes)"
    r"|max_seconds|max_clips_per_video|subset|linear|lokr_factor|resolution|width|height|holdout|patience|min_vcpus_per_gpu"
    r"|T_max|T_0"
)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_YAML_CONSTANTS = _CONSTANTS | {"yes": True, "on": True, "no": False, "off": False}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_MAX_NUMBER_LENGTH = 100
# No program prints a number with three decimals that end in 0, but much of the world writes thousands that way.
_THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}\.\d\d0")
_GROUP_SEPARATOR = "[, '\u2019\xa0\u202f]"
_GROUPED = re.compile(rf"[1-9][0-9]{{0,2}}({_GROUP_SEPARATOR})[0-9]{{3}}(\1[0-9]{{3}})*(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))([eE][-+]?[0-9]+)?")
# No side has one digit or five, so "1,024" is one side and "512,768" is two.
_SIDE = re.compile(rf"[1-9]{_GROUP_SEPARATOR}[0-9]{{3}}(?![0-9])|[^,;\s]+")
_CURLY_QUOTED = re.compile("[\u201c\u201d\u201e\u2018\u2019\u201a\xab].*[\u201c\u201d\u2018\u2019\xbb]", re.DOTALL)
# What becomes of \t, \n, \P and the like between double quotes, in a path that is not a POSIX one or a link.
_EATEN_BACKSLASH = re.compile(r"(?!/|\w+://)(.*[\a-\r\x1b\x85\u2028\u2029].|[A-Za-z]:\xa0)", re.DOTALL)


class Unquoted(str):
    """A value as it was typed without quotes, before its key has decided its type."""

    comment = ""  # the start of the rest of its line


def is_text_key(key: str) -> bool:
    return any(pattern.fullmatch(key) for pattern in (_PATH_KEY, _PROSE_KEY, _WORD_KEY))


def two_meanings(text: str) -> str | None:
    """Return the advice for a count such as 2.000, or None for any other text."""
    text = text.strip()
    if not _THOUSANDS.fullmatch(text):
        return None
    return f"That is ambiguous, so write either {text.replace('.', '')} or {float(text):g}."


def typed_number(text: str) -> int | float | str:
    """Read a number as people type it into a field, such as 1,000, 1 000, 0,0001 or 1e-4.

    Any other text, and text with two likely meanings, is returned as it is, for a schema to refuse.
    """
    text = text.strip()
    if len(text) > _MAX_NUMBER_LENGTH or two_meanings(text):
        return text
    plain = text
    if _GROUPED.fullmatch(text):
        plain = re.sub(_GROUP_SEPARATOR, "", text)
    elif _DECIMAL_COMMA.fullmatch(text):
        plain = text.replace(",", ".")
    if _INTEGER.fullmatch(plain):
        return int(plain)
    return float(plain) if _DECIMAL.fullmatch(plain) else text


def typed_sides(text: str) -> list[int | float | str]:
    """Read a list of sides in pixels, such as "512, 1,024" or "512 768"."""
    return [typed_number(side) for side in _SIDE.findall(text)]


def has_curly_quotes(text: str) -> bool:
    """Tell whether a text stands between the quotation marks that a word processor puts in place of plain ones."""
    return _CURLY_QUOTED.fullmatch(text) is not None


def has_eaten_backslash(path: str) -> bool:
    return _EATEN_BACKSLASH.match(path) is not None


def with_types(value: Any, key: str = "", label: str = "") -> Any:
    """Return parsed data with a plain value in place of each `Unquoted` one.

    Args:
        key: The key that holds the value, or holds the list that it is in.
        label: The value's path, for a message.
    """
    if key == "metadata":
        return _as_json(value)
    if isinstance(value, list):
        return [with_types(item, key, f"{label}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict):
        typed = {}
        for name, item in value.items():
            item_key = key if key in _TEXT_SECTIONS else str(name)
            typed[str(name)] = with_types(item, item_key, f"{label}.{str(name)[:100]}".lstrip("."))
        return typed
    if isinstance(value, Unquoted):
        if has_curly_quotes(value):
            raise _invalid(f'{label} is in curly quotes. Replace them with plain ones ("), or put those around them.')
        return _as_text(value, key, label) if is_text_key(key) else _as_value(str(value), key, label)
    if isinstance(value, str) and _PATH_KEY.fullmatch(key) and has_eaten_backslash(value):
        raise _invalid(
            f"{label} is a Windows path in double quotes, where \\t or \\n is a tab or a line break. Write each \\ "
            "as / or as \\\\."
        )
    return value


def without_quotes(value: Any, key: str = "") -> Any:
    """Read each text such as "0.01" or "false" as a number or a boolean, for a key that no schema gives a type."""
    if isinstance(value, dict):
        return {name: without_quotes(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [without_quotes(item, key) for item in value]
    if isinstance(value, str) and not is_text_key(key):
        return _as_value(value.strip(), key, key)
    return value


def _as_text(value: Unquoted, key: str, label: str) -> str | bool | None:
    """Keep the text. Only the words with which programs write that a key is not set keep that meaning."""
    takes_hashtags = _PROSE_KEY.fullmatch(key) or (key == "trigger_word" and not value)
    if re.match(r" #[^\s#]" if takes_hashtags else r" #\d", value.comment):
        raise _invalid(
            f"{label} is cut short by a #, which starts a comment. Put the text in quotes. If it is a comment, put a "
            "space after the #."
        )
    if key == "env" and _folded(value) in ("true", "false"):
        return str(value)
    return _CONSTANTS.get(_folded(value), str(value))


def _as_json(value: Any) -> Any:
    """Read the caller's own data. Whatever JSON would not read as a number or a constant is text."""
    if isinstance(value, dict):
        return {str(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _folded(value) in _CONSTANTS:
        return _CONSTANTS[_folded(value)]
    try:
        return json.loads(value, parse_constant=str)
    except ValueError:
        return str(value)


def _as_value(text: str, key: str, label: str) -> Any:
    """Read a constant or a decimal number. Anything else, such as 1:30 or 0x10, stays text for the schema to judge."""
    if _folded(text) in _YAML_CONSTANTS:
        return _YAML_CONSTANTS[_folded(text)]
    if len(text) > _MAX_NUMBER_LENGTH:
        return text
    advice = two_meanings(text)
    if advice and _WHOLE_NUMBER_KEY.fullmatch(key):
        raise _invalid(f"{label} is {text}. {advice}")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _DECIMAL.fullmatch(text) else text


def _folded(text: str) -> str:
    """Return a word in lower case if it has one of YAML's other two spellings, as in False and NULL."""
    return text.lower() if text.istitle() or text.isupper() else text


def repeated_key_error(key: str, first_line: int, line: int) -> JobError:
    where = f"on line {line}" if line == first_line else f"on line {first_line} and on line {line}"
    return _invalid(f"{key[:100]} is given twice, {where}. Merge the two, or remove one.")


def _invalid(message: str) -> JobError:
    return JobError("invalid_request", message.strip())
