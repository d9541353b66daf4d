"""Which of the files under a job's name lorapod has written. A user may keep others there, such as a dataset."""

import re
from collections.abc import Collection
from pathlib import Path

from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import LOG_KEY, OWNER_FILE, RESULT_KEY

# Other programs use these names too, so they count only in a folder that is known to be a job's.
COMMON_KEYS = frozenset({RESULT_KEY, LOG_KEY, "config.yaml", "metrics.jsonl", "report.html", "README.md"})
_OWN_KEY = re.compile(
    r"resume/(\d{9}\.checkpoint|(attempt|input|pod|probe|sent)-[^/]+)"
    r"|samples/\d+__\d{9}_\d+\.\w+"
    r"|generated/[0-9a-f]*-[0-9a-f]{12}/[^/]+"
    r"|recovered/[0-9a-f]+/.+"
    r"|(.+/)?\.[^/]+\.partial/.+"
    rf"|{re.escape(OWNER_FILE)}"
)
_LIKELY_KEY = re.compile(r"resume/[^/]+\.(json|txt)|\.sending/.+|optimizer\.pt")


def job_keys(name: str, keys: Collection[str]) -> list[str]:
    """Return those of a folder's keys that are the job's. Without a sign of lorapod in the folder, none is."""
    own = {key for key in keys if _OWN_KEY.fullmatch(key)}
    loras = {key for save in OutputFolder(Path(), name).saves_among(keys).values() for key in save}
    likely = {key for key in keys if _LIKELY_KEY.fullmatch(key)}
    has_record = any(key.startswith("resume/") and key.endswith(".json") for key in likely)
    if not (own or has_record or (loras and RESULT_KEY in keys)):
        return []
    captions = {key for key in keys if key.startswith("captions/")} - own
    if not all(key.endswith(".txt") for key in captions):  # With pictures among them, they are a dataset.
        captions = set()
    return sorted(own | loras | likely | captions | COMMON_KEYS.intersection(keys))
