"""Field types shared by the request and the job file, and their errors as plain sentences."""

import difflib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from lorapod.core.errors import JobError, listed
from lorapod.core.redact import Redactor

MAX_DEPTH = 20
MAX_VALUES = 250_000
MOST_EXPLAINED = 50


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, str) and not value.strip().isdecimal():
        try:
            return float(value)
        except ValueError:
            raise ValueError("must be a number") from None
    return value


def _share_or_count(value: float) -> float:
    if value > 0.5 and value % 1:
        raise ValueError("must be a share of at most 0.5, or a whole number of items")
    return value


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character")
    return text


class NullIsUnset(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Holdout = Annotated[Positive, Field(le=10**8), AfterValidator(_share_or_count)]
Count = Annotated[int, Field(ge=1, le=10**8), BeforeValidator(_number)]
CountFromZero = Annotated[int, Field(ge=0, le=10**8), BeforeValidator(_number)]
Rank = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_number)]
BatchSize = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_number)]
Frames = Annotated[int, Field(ge=1, le=1001), BeforeValidator(_number)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
Side = Annotated[int, Field(ge=32, le=8192), BeforeValidator(_number)]
Resolutions = Annotated[list[Side], Field(min_length=1, max_length=16), BeforeValidator(as_list)]
Text = Annotated[str, Field(max_length=10_000), AfterValidator(_no_nul)]
PathText = Annotated[str, Field(min_length=1, max_length=8000), AfterValidator(_no_nul)]
Paths = Annotated[list[PathText], Field(max_length=3), BeforeValidator(as_list)]


def is_oversized(data: Any, most: float = MAX_VALUES) -> bool:
    """Whether nesting, or YAML aliases that repeat each other, make `data` unsafe to walk."""
    level, seen = [data], 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict | list):
                seen += len(value)
                if seen > most:
                    return True
                below += value.values() if isinstance(value, dict) else value
        level = below
    return bool(level)


def nearest(name: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(name.lower()[:100], list(valid), n=1, cutoff=0)[0]


def shown(value: Any) -> str:
    """A caller's value, short enough for a message. Masked first, so that no half of a secret is left."""
    text = Redactor().text(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))
    return text if len(text) <= 60 else text[:57] + "..."


def dotted(location: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in location).lstrip(".")


def sentence(field: str, problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors as a sentence about `field`."""
    if problem["type"] == "missing":
        return f"{field} is missing: add it."
    if problem["type"] in ("model_type", "dict_type"):
        return f"{field} must be an object of keys and values, not {shown(problem['input'])}."
    rule = problem["msg"].removeprefix("Value error, ")
    if "should" in rule:
        rule = "must" + rule.split("should", 1)[1]
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return f"{field} {rule}."
    return f"{field} {rule}, not {shown(problem['input'])}."


def explained(error: ValidationError, explain: Callable[[Any], str]) -> JobError:
    """Only the first problems are put into words, as seeking the name that each has misspelt takes long."""
    problems = error.errors(include_url=False)
    first = dict.fromkeys(map(explain, problems[:MOST_EXPLAINED]))
    return JobError("invalid_request", listed(list(first), more=len(problems[MOST_EXPLAINED:])))


def refusal(error: ValidationError, name: Callable[[str], str] = str) -> JobError:
    return explained(error, lambda problem: sentence(name(dotted(problem["loc"])), problem))
