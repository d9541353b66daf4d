"""Building results, and making them safe to send to a caller."""

import math
from collections.abc import Mapping
from typing import Any

from lorapod.core.errors import JobError
from lorapod.core.notices import Notice
from lorapod.core.redact import Redactor, SignedUrl, map_leaves

Result = dict[str, Any]
_MAX_TEXT_LENGTH = 66_000  # enough for the longest caption


def error_result(error: JobError) -> Result:
    """Return the result that reports `error`."""
    result: Result = {"status": "error", "error": str(error), "code": error.code}
    if error.reason:
        result["reason"] = error.reason.value
    if error.files:
        result["files"] = error.files
    if error.dataset_report:
        result["dataset"] = error.dataset_report
    if error.job_name:
        result["job_name"] = error.job_name
    return result


def sanitise_result(result: Mapping[str, Any], redactor: Redactor) -> Result:
    """Return a copy of `result` that is strict JSON, has no overlong text and holds no secrets.

    Given anything but strict JSON of a modest size, the RunPod SDK posts nothing, or invalid JSON.
    """

    def clean(value: Any) -> Any:
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if value is None or isinstance(value, int | SignedUrl):
            return value
        text = redactor.text(str(value))
        if len(text) > _MAX_TEXT_LENGTH:
            text = text[: _MAX_TEXT_LENGTH - 3] + "..."
        if isinstance(value, Notice):
            return Notice(value.kind, text)
        return text

    return map_leaves(result, clean)


def without_urls(value: Any) -> Any:
    """Remove every `url` from a result before it is saved to a file, because the links are signed and expire."""
    if isinstance(value, dict):
        return {key: without_urls(item) for key, item in value.items() if key != "url"}
    if isinstance(value, list):
        return [without_urls(item) for item in value]
    return value
