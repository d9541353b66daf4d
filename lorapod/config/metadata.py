"""The `metadata` param: the caller's own JSON, which is returned as it was sent and has no other effect."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator

from lorapod.config.request_fields import optional_param
from lorapod.core.redact import Redactor, map_leaves
from lorapod.core.validation import is_oversized

_MAX_BYTES = 4096
_MAX_DEPTH = 10  # The records that hold it add levels of their own, and have a limit too.
_KEY_ID_IN_LINK = re.compile(r"(?<=[?&])(X-Amz-Credential|AWSAccessKeyId)=\w+")


def _is_small_json(value: Any) -> bool:
    if is_oversized(value, _MAX_BYTES, max_depth=_MAX_DEPTH + 1):
        return False
    try:
        content = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError):
        return False
    return len(content) <= _MAX_BYTES and json.loads(content) == value  # JSON would turn a key such as 7 into text


def _check(value: Any) -> Any:
    if not _is_small_json(value):
        raise ValueError("must be JSON of up to 4 KB")
    return value


Metadata = Annotated[Any, AfterValidator(_check)]


def metadata_param() -> Any:
    return optional_param(
        "[Your own data](requests.md#metadata), which is returned unchanged with progress, the result and a failure.",
        'JSON of up to 4,096 bytes and 10 levels, such as {"customer": "007"}',
    )


def holds_secret(metadata: Any, redactor: Redactor) -> bool:
    """Tell whether any key or value holds a token or key. The key's id in a signed link is no secret."""
    leaves: list[Any] = []
    map_leaves(metadata, leaves.append)
    return any(redactor.contains_secret(_KEY_ID_IN_LINK.sub("", str(leaf))) for leaf in leaves)


def metadata_of(data: Any, redactor: Redactor) -> Any:
    """Return the metadata of a request's `input`, however wrong the rest is. It is None unless it may be returned."""
    params = data.get("params") if isinstance(data, dict) else None
    metadata = params.get("metadata") if isinstance(params, dict) else None
    if _is_small_json(metadata) and not holds_secret(metadata, redactor):
        return metadata
    return None
