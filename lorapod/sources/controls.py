"""The task that downloads a request's control pictures. It runs in a child process, which a cancel kills."""

from pathlib import Path

from pydantic import BaseModel

from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetBudget
from lorapod.core.settings import Settings
from lorapod.core.urls import label
from lorapod.sources.folder import BudgetedFolder, SourceError
from lorapod.sources.lora import download_one_file


class ControlFetchTask(BaseModel):
    links: list[str]
    folder: Path


def fetch_controls(task: ControlFetchTask) -> list[Path]:
    """Download the pictures within a dataset's limits, and return their paths in the order of the links."""
    settings = Settings.from_env()
    budget = DatasetBudget(settings.limits)
    paths = []
    for index, link in enumerate(task.links):
        try:
            paths.append(download_one_file(link, BudgetedFolder(task.folder / str(index), budget), settings, "control"))
        except SourceError as error:
            raise JobError("invalid_request", f"The ctrl_img ({label(link)}) {error}.") from None
    return paths
