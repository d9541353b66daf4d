"""The failure of a scan that found files which cannot be trained."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from lorapod.core.errors import JobError
from lorapod.data.dataset_warnings import name_some
from lorapod.data.items import ScannedDataset

_MOST_FILES = 1000  # in a result
_MOST_NAMES_IN_A_SENTENCE = 50


class BadFilesError(JobError):
    """Some files cannot be trained. `files` lists them as `{file, reason}`, and goes into the failure's result.

    `datasets` is what could be scanned without them. It lacks any dataset that has no good file, or that has another
    kind of problem too, so it may be empty. Nothing in it is held out.
    """

    def __init__(self, message: str, files: Sequence[dict[str, str]], datasets: Sequence[ScannedDataset]) -> None:
        super().__init__("dataset", message)
        self.files = list(files[:_MOST_FILES])
        self.datasets = list(datasets)


def reasons_of(bad: Mapping[str, str]) -> dict[str, str]:
    """Turn each file's problem, which finishes the sentence "<file> ...", into a reason that stands alone."""
    return {name: f"the file {problem}" for name, problem in bad.items()}


def as_entries(reasons: Mapping[str, str]) -> list[dict[str, str]]:
    """List files with their reasons, as a result does."""
    return [{"file": name, "reason": reason} for name, reason in sorted(reasons.items())]


def bad_file_sentences(bad: Mapping[str, str]) -> Iterator[str]:
    """Describe the bad files. Those with the same problem share a sentence, so that more of them can be named."""
    names_by_problem = collections.defaultdict(list)
    for name, problem in sorted(bad.items()):
        names_by_problem[problem].append(name)
    for problem, names in names_by_problem.items():
        subject = name_some(names, _MOST_NAMES_IN_A_SENTENCE)
        if len(names) > 1:
            subject = f"Each of {subject}"
        yield f"{subject} {problem}."
