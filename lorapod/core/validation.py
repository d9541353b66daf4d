"""Field types shared by the request and the job file, and their errors as plain sentences."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from lorapod.core.errors import JobError, join_problems
from lorapod.core.redact import Redactor
from lorapod.core.typed_values import two_meanings
from lorapod.core.unicode import is_valid_unicode, replace_invalid

MAX_EXPLAINED_PROBLEMS = 50  # problems beyond this many are only counted
MAX_PROMPTS = 100
MAX_CONTROLS = 3
_MAX_DEPTH = 20
_MAX_VALUES = 250_000
_MAX_NAME_LENGTH = 100
_MAX_SHOWN_LENGTH = 60


class _SpellingError(ValueError):
    """A number whose separators are unclear. `advice` is the sentence that says how to write it."""

    def __init__(self, advice: str) -> None:
        super().__init__("must be a number")
        self.advice = advice


def _parse_number(value: Any) -> Any:
    """Refuse booleans, and parse text such as "1e-4". Whole numbers in text are left to pydantic."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, str) and not value.strip().isdecimal():
        try:
            return float(value)
        except ValueError:
            if re.search(r"\d[,.'\s]\d", value):
                raise _SpellingError("Write decimals with a point, and thousands with no separator.") from None
            raise ValueError("must be a number") from None
    return value


def _parse_count(value: Any) -> Any:
    """Parse a number that is often in the thousands, so that the point in "2.000" may be a separator."""
    advice = two_meanings(value) if isinstance(value, str) else None
    if advice:
        raise _SpellingError(advice)
    return _parse_number(value)


def _check_share_or_count(value: float) -> float:
    if value > 0.5 and value % 1:
        raise ValueError("must be a share of at most 0.5, or a whole number of items")
    return value


def _check_no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    return text


class NullIsUnset(BaseModel):
    """A model in which a null value gets the field's default, as if the key were absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


def as_list(value: Any) -> Any:
    """Wrap a single value in a list. A list is returned as it is."""
    return value if isinstance(value, list) else [value]


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_parse_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_parse_number)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_parse_count)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_number)]
Holdout = Annotated[Positive, Field(le=10**8), AfterValidator(_check_share_or_count)]
Count = Annotated[int, Field(ge=1, le=10**8), BeforeValidator(_parse_count)]
CountFromZero = Annotated[int, Field(ge=0, le=10**8), BeforeValidator(_parse_count)]
Rank = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_parse_count)]
BatchSize = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_parse_count)]
Frames = Annotated[int, Field(ge=1, le=1001), BeforeValidator(_parse_count)]
Fps = Annotated[float, Field(ge=0.01, le=240), BeforeValidator(_parse_number)]
SampleSteps = Annotated[int, Field(ge=1, le=1000), BeforeValidator(_parse_count)]  # the models know 1,000 noise levels
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_parse_count)]
Side = Annotated[int, Field(ge=32, le=8192), BeforeValidator(_parse_count)]
Resolutions = Annotated[list[Side], Field(min_length=1, max_length=16), BeforeValidator(as_list)]
MAX_TEXT = 10_000  # characters
Text = Annotated[str, Field(max_length=MAX_TEXT), AfterValidator(_check_no_nul)]
PathText = Annotated[str, Field(min_length=1, max_length=8000), AfterValidator(_check_no_nul)]
Paths = Annotated[list[PathText], Field(max_length=MAX_CONTROLS), BeforeValidator(as_list)]


def is_oversized(data: Any, max_values: float = _MAX_VALUES, *, max_depth: int = _MAX_DEPTH) -> bool:
    """Return whether `data` is nested too deeply, or has too many values, to be walked safely.

    YAML aliases that repeat each other can make a small file expand without bound.
    """
    level = [data]
    value_count = 0
    for _ in range(max_depth):
        next_level: list[Any] = []
        for value in level:
            if not isinstance(value, dict | list):
                continue
            value_count += len(value)
            if value_count > max_values:
                return True
            next_level += value.values() if isinstance(value, dict) else value
        level = next_level
    return bool(level)


def require_valid_unicode(data: Any, name: Callable[[str], str] = str) -> None:
    """Raise if a key or a text in nested data is not valid Unicode. `name` turns a field's path into its label."""
    for location, text in _texts_in(data, ()):
        if not is_valid_unicode(text):
            field = name(replace_invalid(field_path(location)))
            raise JobError(
                "invalid_request",
                f"{field} is not valid Unicode, like half of an emoji or a file name that is not UTF-8. "
                "Type the text again, or rename the file.",
            )


def _texts_in(value: Any, location: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Yield every key and text in nested data, with its location."""
    if isinstance(value, str):
        yield location, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts_in(item, (*location, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            item_location = (*location, str(key))
            yield item_location, str(key)
            yield from _texts_in(item, item_location)


def format_value(value: Any) -> str:
    """Format a caller's value as JSON that is short enough for a message.

    Secrets are masked before the text is cut, so that no half of a secret is left.
    """
    as_json = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    text = Redactor().text(as_json)
    if len(text) <= _MAX_SHOWN_LENGTH:
        return text
    return text[: _MAX_SHOWN_LENGTH - 3] + "..."


def field_path(location: Iterable[str | int]) -> str:
    """Format the location of a pydantic error as a path, such as `datasets[0].folder_path`."""
    path = ""
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        else:
            path += f".{part[:_MAX_NAME_LENGTH]}"
    return path.lstrip(".")


def describe_problem(field: str, problem: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence about `field`."""
    if problem["type"] == "missing":
        return f"{field} is missing: add it."
    if problem["type"] in ("model_type", "dict_type"):
        return f"{field} must be an object of keys and values, not {format_value(problem['input'])}."
    if problem["type"] == "too_long":
        return f"{field} must have at most {problem['ctx']['max_length']:,} items, not {len(problem['input']):,}."
    rule = problem["msg"].removeprefix("Value error, ")
    if "should" in rule:  # as in pydantic's "Input should be a valid integer"
        rule = "must" + rule.split("should", 1)[1]
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return f"{field} {rule}."
    return f"{field} {rule}, not {format_value(problem['input'])}."


def explain_validation_error(error: ValidationError, explain: Callable[[Any], str]) -> JobError:
    """Convert a ValidationError to a JobError, with `explain` writing the sentence for each problem.

    Only the first problems are explained, because searching for the name that a typo stands for is slow.
    """
    problems = error.errors(include_url=False)
    sentences = [explain(problem) + _spelling_advice(problem) for problem in problems[:MAX_EXPLAINED_PROBLEMS]]
    distinct_sentences = list(dict.fromkeys(sentences))
    unexplained = len(problems[MAX_EXPLAINED_PROBLEMS:])
    return JobError("invalid_request", join_problems(distinct_sentences, more=unexplained))


def _spelling_advice(problem: Mapping[str, Any]) -> str:
    error = problem.get("ctx", {}).get("error")
    return f" {error.advice}" if isinstance(error, _SpellingError) else ""


def invalid_request_error(error: ValidationError, name: Callable[[str], str] = str) -> JobError:
    """Convert a ValidationError to a JobError in the usual words. `name` turns a field's path into its label."""

    def explain(problem: Mapping[str, Any]) -> str:
        field = name(field_path(problem["loc"]))
        return describe_problem(field, problem)

    return explain_validation_error(error, explain)
