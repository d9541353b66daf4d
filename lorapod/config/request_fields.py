"""The parts that the schemas of a training request and of a `generate` request share."""

from typing import Annotated, Any, cast

from pydantic import BaseModel, ConfigDict, Field

from lorapod.core.validation import NullIsUnset

JobName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]


class Strict(NullIsUnset):
    """A part of a request, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


def optional_param(description: str, must_be: str) -> Any:
    """Declare an optional param. `must_be` finishes the error message "params.x must be ..."."""
    return Field(default=None, description=description, json_schema_extra={"must_be": must_be})


def must_be(schema: type[BaseModel], param: str) -> str:
    """Return the words that say what a param must be, such as "true or false"."""
    extra = cast("dict[str, str]", schema.model_fields[param].json_schema_extra)
    return extra["must_be"]


def text_to_prompt(value: object) -> object:
    return {"prompt": value} if isinstance(value, str) else value
