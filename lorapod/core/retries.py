"""Which HTTP failures may pass by themselves, and how long to wait before the next try."""

import email.utils
import time
from collections.abc import Mapping


def may_pass(status: int) -> bool:
    return status in (408, 409, 412, 425, 429) or status >= 500


def retry_after(headers: Mapping[str, str]) -> float:
    """The header holds seconds or a date."""
    text = next((value.strip() for name, value in headers.items() if name.lower() == "retry-after"), "0")
    try:
        seconds = (
            float(text)
            if text.replace(".", "", 1).isdecimal()
            else email.utils.parsedate_to_datetime(text).timestamp() - time.time()
        )
    except ValueError:
        return 0
    return max(0, seconds)
