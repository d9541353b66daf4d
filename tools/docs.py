"""`python -m tools.docs`: writes the table of params in docs/requests.md from the request's schema."""

import re
from pathlib import Path

from lorapod.config.request import Params

PAGE = Path(__file__).parents[1] / "docs" / "requests.md"


def current(page: str) -> str:
    rows = ["| Param | Meaning | Must be |", "|---|---|---|"]
    for name, field in Params.model_fields.items():
        rows.append(f"| `{name}` | {_marked(field.title or '')} | {_marked(field.description or '')} |")
    before, start, _, end, after = re.split(
        r"(<!-- From the schema.*? -->\n)(.*?)(<!-- End -->)", page, flags=re.DOTALL
    )
    return "".join([before, start, "\n", *(f"{row}\n" for row in rows), "\n", end, after])


def _marked(text: str) -> str:
    """Paths, links and keys as code."""
    return re.sub(r"<\w+>\S*|[a-z][\w()]*://[\w/]*|(?<![\"\w])\w+_\w+", r"`\g<0>`", text)


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text()))
