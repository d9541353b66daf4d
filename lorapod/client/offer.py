"""A job that has been checked and quoted, and has cost nothing yet."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.client.job_records import Where
from lorapod.client.store_access import StoreAccess


@dataclass(kw_only=True)
class Offer:
    name: str
    model: str
    where: Where
    endpoint: str | None = None
    hardware: str  # in words
    store: StoreAccess
    is_new_store: bool = False  # the job had none, and submitting it makes a private repo on the Hub
    out: Path
    steps: int
    max_cost_usd: float | None
    quote: dict[str, Any]  # as in the `plan` action
    plan: dict[str, Any]
    dataset: dict[str, Any] | None  # the report; None for one that only the worker will read
    warnings: list[str]
    upload_bytes: int = 0
    digest: str = field(default="", repr=False)
    asked: dict[str, Any] = field(default_factory=dict, repr=False)
    sent: dict[str, Any] = field(repr=False)
    runpod: dict[str, Any] = field(default_factory=dict, repr=False)
    files: dict[str, Path] = field(default_factory=dict, repr=False)  # for the store, by key
    scratch: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False)  # holds them

    @property
    def costs_money(self) -> bool:
        return self.where != "local"
