"""Building results, and making them safe to send to a caller."""

import math
from collections.abc import Mapping
from typing import Any

from lorapod.core.errors import JobError, Reason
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


def error_from(failure: Mapping[str, Any]) -> JobError:
    """Return the error that a failure reports. This is the reverse of `error_result`."""
    reason = next((reason for reason in Reason if reason == failure.get("reason")), None)
    error = JobError(failure["code"], failure["error"], reason)
    error.files = failure.get("files") or []
    error.dataset_report = failure.get("dataset")
    error.job_name = failure.get("job_name")
    return error


def with_metadata(result: Mapping[str, Any], metadata: Any) -> Result:
    """Return a result or a progress update with this metadata in place of its own. With None, it has none."""
    others = {key: value for key, value in result.items() if key != "metadata"}
    return others if metadata is None else others | {"metadata": metadata}


def sanitise_result(result: Mapping[str, Any], redactor: Redactor) -> Result:
    """Return a copy of `result` that is strict JSON, has no overlong text and holds no secrets.

    Given anything but strict JSON of a modest size, the RunPod SDK posts nothing, or invalid JSON. The caller's
    metadata stays as it is, because it was checked when it came in.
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

    return with_metadata(map_leaves(result, clean), result.get("metadata"))


def without_urls(value: Any) -> Any:
    """Remove every `url` from a result before it is saved to a file, because the links are signed and expire.

    The caller's metadata stays as it is.
    """
    if isinstance(value, dict):
        return {key: item if key == "metadata" else without_urls(item) for key, item in value.items() if key != "url"}
    if isinstance(value, list):
        return [without_urls(item) for item in value]
    return value
