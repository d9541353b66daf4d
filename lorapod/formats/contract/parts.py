"""The types that the replies of several actions share."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic cannot read the one in Python 3.11

from lorapod.core.errors import ErrorCode, Reason


def doc(description: str) -> Any:
    """Describe a field in the schema."""
    return Field(description=description)


Ending = Literal["completed", "deadline", "cost_cap", "terminated"]
Warnings = Annotated[list[str], doc("Sentences to show to the user.")]
Timings = Annotated[dict[str, float], doc("The seconds spent in each phase.")]
OverallFraction = Annotated[float, Field(ge=0, le=1), doc("How far the action is. It never goes back in an attempt.")]
FileKey = Annotated[str, doc("The file's name under the job's folder in the store.")]
DownloadLink = Annotated[str, doc("A download link, if the store can give one.")]


@with_config(ConfigDict(extra="forbid"))
class Closed(TypedDict):
    """An object that has no other keys than those declared."""


class Reply(Closed):
    metadata: NotRequired[Annotated[Any, doc("The request's metadata, as it was sent.")]]


class LastReply(Reply):
    refresh_worker: NotRequired[Annotated[Literal[True], doc("For RunPod's SDK, which removes it.")]]


class Success(LastReply):
    status: Literal["success"]


class ListedFile(Closed):
    """A file of a dataset that is bad, or was left out."""

    file: str
    reason: str
    dataset: NotRequired[Annotated[int, doc("For a list of links: its index among the request's datasets.")]]
    index: NotRequired[Annotated[int, doc("For a list of links: the index of the file's link in it.")]]
    link: NotRequired[Annotated[str, doc("For a list of links: the file's link, without its query.")]]


class ReportedItem(Closed):
    """An image or a clip, as it would be trained."""

    file: str
    kind: Literal["image", "video"]
    width: int
    height: int
    frames: int
    seconds: Annotated[list[float] | None, doc("Where a clip starts and ends in its video.")]
    caption: str
    controls: list[str]
    control_files: list[str]
    mask: str | None
    repeats: int
    is_reg: bool
    notes: list[str]
    dataset: int
    trigger_word: str | None


class ReportedBucket(Closed):
    width: int
    height: int
    frames: int
    count: int


class DatasetReport(Closed):
    """What a dataset holds."""

    count: Annotated[int, doc("The number of images and clips.")]
    held_out: Annotated[list[str], doc("The files that validation keeps out of training.")]
    items: NotRequired[Annotated[list[ReportedItem], doc("Only inspect lists them.")]]
    skipped: list[ListedFile]
    buckets: list[ReportedBucket]
    warnings: Warnings


class Failure(LastReply):
    """The reply of any action that has failed. From inspect, `dataset` reports on the files that are not bad."""

    status: Literal["error"]
    error: Annotated[str, doc("The cause and the fix. RunPod moves it out of `output`, to the top level of its reply.")]
    code: ErrorCode
    reason: NotRequired[Reason]
    job_name: NotRequired[str]
    files: NotRequired[Annotated[list[ListedFile], doc("The dataset's bad files.")]]
    dataset: NotRequired[DatasetReport]


class RunCost(Closed):
    """The cost of a request. Dollar amounts are null if no price is known."""

    gpu: str | None
    seconds: float
    usd_per_hour: float | None
    price_source: str | None
    usd: float | None


class ResultQuote(Closed):
    """An estimate of the time and the cost."""

    seconds: float
    usd: float | None
    basis: Literal["measurement", "arithmetic"]
    measured_jobs: int
    parts: Annotated[dict[str, float], doc("The seconds of each part.")]
    usd_per_hour: float | None
    price_source: str | None
