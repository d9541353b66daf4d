"""A quote as every page shows it: the time and the price in large type, above a summary of what is bought."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from lorapod.client.offers.quote_range import describe_range, format_estimate
from lorapod.console.render import html
from lorapod.core.units import format_usd


def quote_html(quote: dict[str, Any], rows: Mapping[str, str], warnings: Sequence[str] = ()) -> Markup:
    """Render an offer's `quote`. The page needs "quote.css" among its `assets`."""
    text = html(
        "quote",
        time=format_estimate(quote["seconds"]),
        price=format_usd(quote["usd"]) if quote.get("usd") else None,
        spread=describe_range(quote),
        is_measured=quote.get("basis") == "measurement",
        rows=rows,
        warnings=warnings,
    )
    return Markup(text)
