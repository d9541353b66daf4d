"""The value of `--metadata`."""

from typing import Any

from lorapod.config.json_text import parse_json
from lorapod.core.errors import JobError
from lorapod.core.validation import format_value


def parse_metadata(text: str) -> Any:
    try:
        return parse_json(text, "metadata")
    except (ValueError, RecursionError):
        raise JobError(
            "invalid_request",
            f"""--metadata must be JSON, such as '{{"customer": "007"}}', not {format_value(text)}. To avoid the """
            "shell's quotes, pass --set metadata.customer=007.",
        ) from None
