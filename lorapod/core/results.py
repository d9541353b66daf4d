"""The last stop for everything that is sent to a caller."""

import math
from collections.abc import Mapping
from typing import Any

from lorapod.core.errors import JobError
from lorapod.core.notices import Notice
from lorapod.core.redact import Link, Redactor, map_leaves

Result = dict[str, Any]
_LONGEST_TEXT = 66_000  # the longest caption fits


def failure(error: JobError) -> Result:
    result = {"status": "error", "error": str(error), "code": error.code}
    if error.reason:
        result["reason"] = error.reason.value
    if error.job_name:
        result["job_name"] = error.job_name
    return result


def publishable(result: Mapping[str, Any], redactor: Redactor) -> Result:
    """Strict JSON, small, and free of secrets. The SDK posts nothing, or invalid JSON, for anything else."""

    def clean(value: Any) -> Any:
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if value is None or isinstance(value, int | Link):
            return value
        text = redactor.text(str(value))
        if len(text) > _LONGEST_TEXT:
            text = text[: _LONGEST_TEXT - 3] + "..."
        return Notice(value.kind, text) if isinstance(value, Notice) else text

    return map_leaves(result, clean)


def without_links(value: Any) -> Any:
    """For a result that is kept in a file: its links are signed, and expire."""
    if isinstance(value, dict):
        return {key: without_links(item) for key, item in value.items() if key != "url"}
    return [without_links(item) for item in value] if isinstance(value, list) else value
