"""`dataset_files`: small datasets inside the request."""

import base64
import binascii
import io
import re
from collections.abc import Mapping

from lorapod.core.errors import JobError, listed
from lorapod.core.validation import shown
from lorapod.sources.folder import Folder, SourceError

_DATA_URL = re.compile(r"^data:[^,]{0,200};base64,")


def write_files(files: Mapping[str, str], folder: Folder) -> None:
    problems = []
    for name, text in files.items():
        packed = "".join(_DATA_URL.sub("", text).split()).rstrip("=")
        try:
            folder.write(name, io.BytesIO(base64.b64decode(packed + "=" * (-len(packed) % 4), b"-_", validate=True)))
        except SourceError as error:
            problems.append(f"params.dataset_files {error}.")
        except (binascii.Error, ValueError):
            problems.append(f"params.dataset_files[{shown(name)}] is not base64: encode every file, captions too.")
    if problems:
        raise JobError("dataset", listed(problems))
