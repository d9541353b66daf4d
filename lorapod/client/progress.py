"""What can be seen of a job while it runs."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.client.job_records import JobFolder
from lorapod.client.job_store import JobStore
from lorapod.formats.metrics import Curve, read_metrics
from lorapod.formats.output_folder import first_and_last_previews, preview_slot
from lorapod.formats.records import StoredPreview

_METRICS = "metrics.jsonl"


@dataclass(frozen=True)
class Glimpse:
    previews: list[StoredPreview] = field(default_factory=list)  # by step and prompt
    curves: dict[str, Curve] = field(default_factory=dict)


def glimpse(store: JobStore, entry: JobFolder, folder: Path) -> Glimpse:
    """The previews are brought to `folder`."""
    slots = {slot: key for key in sorted(store.keys("samples")) if (slot := preview_slot(key))}
    kept = first_and_last_previews(sorted(slots.items()))
    if new := {key: folder / key for _, key in kept if not (folder / key).exists()}:
        store.get(new)
    prompts = dict(enumerate(next((each.prompts for each in reversed(store.attempts()) if each.prompts), [])))
    previews = [StoredPreview(file=key, step=step, prompt=prompts.get(index, "")) for (step, index), key in kept]
    curves = read_metrics(store.read(_METRICS).get(_METRICS, b""))
    with contextlib.suppress(FileNotFoundError):  # the stored curve ends at the last save
        stored, polled = curves.setdefault("loss", []), dict(read_metrics(entry.losses.read_bytes()).get("loss", []))
        stored += sorted(point for point in polled.items() if point[0] > (stored[-1][0] if stored else 0))
    return Glimpse([each for each in previews if (folder / each.file).exists()], curves)


def note_loss(entry: JobFolder, step: int, loss: float) -> None:
    with contextlib.suppress(OSError), entry.losses.open("a") as file:
        file.write(json.dumps({"step": step, "loss": loss}) + "\n")
