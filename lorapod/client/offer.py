"""The result of `Client.prepare`."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.client.job_records import Where
from lorapod.client.store_access import StoreAccess
from lorapod.formats.pod_order import JobAction


@dataclass(kw_only=True)
class Offer:
    """A job that has been checked and quoted, and has cost nothing yet. Pass it to `Client.submit` to start it.

    Attributes:
        action: "train" or "generate".
        name: The job's name. It is generated if the request has none.
        model: The model's key, such as "flux_dev".
        where: "local", "endpoint" or "pod".
        endpoint: The endpoint's id, or None if the job runs elsewhere.
        hardware: A description of the machine and its GPU, to show to the user.
        store: Where the job's checkpoints and results are kept. `store.url` is the address.
        is_new_store: Whether no store was set, so that a private repo on the Hub is used. Submitting creates the
            repo if it does not exist.
        out: The output folder. `Job.fetch` puts the job's files in `<out>/<name>/`.
        steps: The total number of training steps, or of pictures to generate.
        loras: For "generate": a description of each LoRA that is used, to show to the user.
        max_cost_usd: The spending cap. Only a job on this computer can have None.
        has_default_cap: Whether the request sets no cap, so that `max_cost_usd` was chosen from the quote.
        keys: The names of this computer's keys that the worker is given, each with the reason. It holds no value.
        quote: The estimate, as the `plan` action returns it. It includes `seconds`, `usd` and `usd_per_hour`. The
            last two are None if no price is known. For a remote job, `seconds_range` and `usd_range` hold the lowest
            and the highest figure over the GPUs that it may get.
        plan: How the job will fit into the GPU's memory, as the `plan` action returns it.
        dataset: The report on the dataset, or None for a remote dataset that only the worker will read.
        warnings: Sentences to read before submitting. `Client.submit` may add some about the store.
        upload_bytes: The size of the request and the files that submitting sends. It is 0 for a local job.
        stored_result: The result of this same job, if the store already holds it finished. Submitting the offer then
            starts nothing and costs nothing, and `Job.fetch` downloads the stored files.
    """

    action: JobAction = "train"
    name: str
    model: str
    where: Where
    endpoint: str | None = None
    hardware: str
    store: StoreAccess
    is_new_store: bool = False
    out: Path
    steps: int
    loras: list[str] = field(default_factory=list)
    max_cost_usd: float | None
    has_default_cap: bool = False
    keys: dict[str, str] = field(default_factory=dict)
    quote: dict[str, Any]
    plan: dict[str, Any]
    dataset: dict[str, Any] | None
    warnings: list[str]
    upload_bytes: int = 0
    stored_result: dict[str, Any] | None = field(default=None, repr=False)

    # The remaining fields are for `Client.submit`.
    digest: str = field(default="", repr=False)  # equal for two offers of the same job
    asked: dict[str, Any] = field(default_factory=dict, repr=False)  # the request as the user gave it
    sent: dict[str, Any] = field(repr=False)  # the `input` that a worker gets
    runpod: dict[str, Any] = field(default_factory=dict, repr=False)  # the resolved `runpod` block
    # The variables with which a remote worker changes a request, or None if they cannot be read.
    worker_settings: dict[str, str] | None = field(default=None, repr=False)
    updates_endpoint: bool = field(default=False, repr=False)  # whether its endpoint is kept on this client's code
    webhook: str | None = field(default=None, repr=False)  # It may hold a token.
    unended_job_ids: list[str] = field(default_factory=list, repr=False)  # of the store's attempts that may be running
    resumes_from_step: int = field(default=0, repr=False)  # of the store's checkpoint, if it is proved to be this job's
    files: dict[str, Path] = field(default_factory=dict, repr=False)  # the files to upload, by their key in the store
    scratch: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False)  # keeps packed files on disk

    @property
    def costs_money(self) -> bool:
        """Whether RunPod bills for the job."""
        return self.where != "local" and self.stored_result is None
