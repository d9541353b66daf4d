"""Flags that take several numbers. A comma that may be meant as part of a number is refused, and never guessed at."""

import itertools
import re
from collections.abc import Sequence

from lorapod.core.errors import JobError
from lorapod.core.validation import format_value

_COMMA = re.compile("[,\N{FULLWIDTH COMMA}]")
# Each pattern matches two neighbours in a list that are more likely one number, such as 1,500 or 0,8.
_ONE_NUMBER_AND_FIX = {
    "--step": (r"\d,\d{3}|\d+,0\d+", "Write a step without a comma, as in 1500"),
    "--seed": (r"\d+,0\d+", "Write a seed without a comma, as in 1000"),
    "--strength": (r"-?\d,([3-9]|\d\d+)", "Write a fraction with a point, as in 0.8"),
}


def split_numbers(flag: str, texts: Sequence[str]) -> list[str]:
    """Return the items of a flag that may be repeated, and that takes a list with commas each time."""
    one_number, fix = _ONE_NUMBER_AND_FIX[flag]
    items = []
    for text in texts:
        parts = [part.strip() for part in _COMMA.split(text)]
        if parts[1:] and not parts[-1]:
            raise JobError("invalid_request", f"{flag} ends with a comma. Remove it, or the space after it.")
        if any(re.fullmatch(one_number, ",".join(pair)) for pair in itertools.pairwise(parts)):
            raise JobError(
                "invalid_request",
                f"{flag} {format_value(text)} is unclear, because a comma separates values. {fix}. If you do mean "
                f"several values, give {flag} once for each.",
            )
        items += parts
    return items
