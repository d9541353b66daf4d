"""Small datasets that arrive inside the request, as `dataset_files`."""

import base64
import io
import re
from collections.abc import Mapping

from lorapod.core.errors import JobError, join_problems
from lorapod.core.validation import format_value
from lorapod.sources.folder import BudgetedFolder, SourceError

_DATA_URL_PREFIX = re.compile(r"^data:[^,]{0,200};base64,")


def write_files(files: Mapping[str, str], folder: BudgetedFolder) -> None:
    """Decode the files into the folder. Raise one error that lists all bad files."""
    problems = []
    for name, text in files.items():
        try:
            folder.write(name, io.BytesIO(decode_base64(text)))
        except SourceError as error:
            problems.append(f"params.dataset_files {error}.")
        except ValueError:
            problems.append(
                f"params.dataset_files[{format_value(name)}] is not base64. Encode every file, including captions."
            )
    if problems:
        raise JobError("dataset", join_problems(problems))


def decode_base64(text: str) -> bytes:
    """Decode base64 in either alphabet, with or without padding, line breaks and a data URL's prefix."""
    digits = "".join(_DATA_URL_PREFIX.sub("", text).split()).rstrip("=")
    padding = "=" * (-len(digits) % 4)
    return base64.b64decode(digits + padding, altchars=b"-_", validate=True)
