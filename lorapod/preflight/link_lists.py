"""A job's lists of links: the files that they become, and the link that each bad file came from."""

from dataclasses import replace
from typing import Any

from lorapod.config.link_lists import as_source
from lorapod.core.urls import without_query
from lorapod.data.items import ScannedDataset
from lorapod.preflight.validate import CheckedJob
from lorapod.sources.link_names import file_names


class LinkLists:
    """The lists of one job. `links` has each list's links by their file names, under the list's address."""

    def __init__(self, job: CheckedJob) -> None:
        given = [job.params.dataset_path, *(concept.path for concept in job.params.datasets or [])]
        lists = {as_source(links): links for links in given if isinstance(links, list)}
        self.links: dict[str, dict[str, str]] = {}
        self._origins: dict[str, dict[str, Any]] = {}  # by file name
        for number, dataset in enumerate(job.process.datasets):
            source = dataset.folder_path
            if source not in lists or source in self.links:
                continue
            self.links[source] = dict(zip(file_names(lists[source], number), lists[source], strict=True))
            for index, (name, link) in enumerate(self.links[source].items()):
                self._origins[name] = {"dataset": number, "index": index, "link": without_query(link)}

    def with_origins(self, files: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add its link to each `{file, reason}` that came from one."""
        return [entry | self._origins.get(entry["file"], {}) for entry in files]

    def with_skipped_links(self, datasets: list[ScannedDataset]) -> list[ScannedDataset]:
        return [replace(dataset, skipped=self.with_origins(dataset.skipped)) for dataset in datasets]
