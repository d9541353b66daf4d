"""The `datasets` param, which gives a job several concepts and its regularisation pictures."""

import itertools
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from lorapod.config.link_lists import SourceOrLinks, as_source
from lorapod.config.request_fields import Strict
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.core.validation import Count, Paths, PathText, Text, as_list

JOB_FILE_KEYS = {"path": "folder_path", "repeats": "num_repeats"}  # the keys that a job file spells differently
_SOURCE_KEYS = ("folder_path", "control_path", "control_path_1", "control_path_2", "control_path_3", "mask_path")
_SUBJECT_KEYS = ("trigger_word", "default_caption")
_ROLE_KEYS = ("is_reg", "num_repeats", "network_weight")


class Concept(Strict):
    """One entry of `datasets`."""

    path: SourceOrLinks
    trigger_word: Text | None = None
    default_caption: Text | None = None
    repeats: Annotated[Count, Field(le=10_000)] | None = None
    is_reg: bool | None = None
    control_path: Paths | None = None
    mask_path: PathText | None = None

    @model_validator(mode="after")
    def _check_no_trigger_for_reg(self) -> Self:
        if self.is_reg and self.trigger_word:
            raise ValueError("has is_reg, so it shows what the trigger word does not mean. Remove its trigger_word")
        return self


def _text_to_concept(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


Concepts = Annotated[
    list[Annotated[Concept, BeforeValidator(_text_to_concept)]],
    Field(min_length=1, max_length=1000),
    BeforeValidator(as_list),
]


def dataset_entries(params: dict[str, Any], *, has_inline_files: bool) -> list[dict[str, Any]]:
    """List a request's datasets in the job file's keys, with their sources and default captions.

    First come those of `dataset_path`, `dataset_files` and `config.datasets`, and then those of `datasets`.

    Args:
        params: The params that are set, as plain data.
    """
    entries = _config_entries(params)
    concepts = [
        {JOB_FILE_KEYS.get(key, key): value for key, value in concept.items()} for concept in params.get("datasets", [])
    ]
    for concept in concepts:
        concept["folder_path"] = as_source(concept["folder_path"])
    first = entries[0]
    has_first = has_inline_files or "dataset_path" in params or first.get("folder_path")
    if concepts and (not all(entry.get("folder_path") for entry in entries[1:]) or (entries[1:] and not has_first)):
        raise JobError(
            "invalid_request",
            "params.config.datasets has several entries, and one has no folder_path. Beside params.datasets, give "
            "each its folder_path, or keep one entry with the settings for all.",
        )

    # The first entry's settings hold for the added datasets too, but for those that describe its own pictures.
    own_keys = (*_SOURCE_KEYS, *_SUBJECT_KEYS, *_ROLE_KEYS) if has_first else _SOURCE_KEYS
    added = []
    for concept in concepts:
        left_out = (*own_keys, *_SUBJECT_KEYS) if concept.get("is_reg") else own_keys
        shared = {key: value for key, value in first.items() if key not in left_out}
        added.append(_with_default_caption(shared | concept, params) | concept)
    entries = [_with_default_caption(entry, params) for entry in entries]
    if concepts and not has_first:
        _require_one_owner(params, first, concepts)
        added[0] = {key: first[key] for key in _SOURCE_KEYS if key in first} | added[0]
        entries = []
    entries += added

    _set_sources(entries[0], params)
    if concepts:
        _refuse_nested(entries)
    return entries


def _config_entries(params: dict[str, Any]) -> list[dict[str, Any]]:
    entries = as_list(params.get("config", {}).get("datasets") or [{}])
    if not all(isinstance(entry, dict) for entry in entries):
        raise JobError("invalid_request", "params.config.datasets must be a list of objects, one for each dataset.")
    return list(entries)


def _with_default_caption(entry: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Copy an entry. The param describes the subject, which regularisation pictures do not show."""
    if "default_caption" in params and not entry.get("is_reg"):
        return entry | {"default_caption": params["default_caption"]}
    return dict(entry)


def _require_one_owner(params: dict[str, Any], settings: dict[str, Any], concepts: list[dict[str, Any]]) -> None:
    """Raise for controls or masks outside `datasets`, unless they can only be meant for its first entry."""
    subjects = [concept for concept in concepts if not concept.get("is_reg")]
    for key in _SOURCE_KEYS:
        if (params.get(key) or settings.get(key)) and (subjects != concepts[:1] or key in concepts[0]):
            raise JobError(
                "invalid_request",
                f"{param_name(key)} belongs to one dataset. Move it into that dataset's entry in params.datasets.",
            )


def _set_sources(entry: dict[str, Any], params: dict[str, Any]) -> None:
    if "dataset_path" in params:
        entry["folder_path"] = as_source(params["dataset_path"])
    if "mask_path" in params:
        entry["mask_path"] = params["mask_path"]
    if "control_path" in params:
        entry["control_path"] = params["control_path"]
        for number in (1, 2, 3):
            entry.pop(f"control_path_{number}", None)


def _refuse_nested(entries: list[dict[str, Any]]) -> None:
    """Raise for a dataset inside another. Subfolders are read, so its pictures would be trained as both."""
    sources = [str(entry["folder_path"]) for entry in entries if entry.get("folder_path")]
    folders = sorted({absolute_path(source) for source in sources if not is_link(source)})
    for outer, inner in itertools.pairwise(folders):
        if inner.is_relative_to(outer):
            raise JobError(
                "invalid_request",
                f"The dataset {inner} is inside the dataset {outer}, so its pictures would be trained as both. Move "
                "it out of that folder.",
            )
