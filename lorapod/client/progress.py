"""The previews and curves of a job that may still be running."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.client.job_folders import JobFolder
from lorapod.client.job_store import JobStore
from lorapod.client.own_files import OwnFiles
from lorapod.core.results import Result
from lorapod.formats.metrics import Curve, read_metrics
from lorapod.formats.output_folder import first_and_last_previews, parse_preview_key
from lorapod.formats.records import StoredPreview
from lorapod.run_state.recommendation import Recommendation

_METRICS_FILE = "metrics.jsonl"


@dataclass(frozen=True)
class Glimpse:
    """What `Job.glimpse` returns.

    Attributes:
        previews: The previews, ordered by step and then by prompt. Each has a `step`, a `prompt` and a `file`, whose
            path counts from `<out>/<name>/`. Of a long job, only the first and the latest are included.
        curves: The (step, value) points of each curve, by its name. The training loss is "loss". The scores are
            "likeness", "copying" and "drift".
        recommendation: The `step` of the save to use so far, and one sentence of `advice`. Without scores, both are
            None.
    """

    previews: list[StoredPreview] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    recommendation: Recommendation = field(default_factory=Recommendation)


def read_glimpse(store: JobStore, own_files: OwnFiles, job_folder: JobFolder, out: Path) -> Glimpse:
    """Read the job's previews and curves from its store. New previews are downloaded to `out`."""
    if not own_files.owns_folder:
        return Glimpse(curves=_curves(b"", job_folder))
    metrics = store.read(_METRICS_FILE).get(_METRICS_FILE, b"")
    curves = _curves(metrics, job_folder)
    records = own_files.records() if "likeness" in curves else None
    recommendation = Recommendation()
    if records:
        recommendation = store.find_saves(records, known=None, may_list=False).recommendation
    return Glimpse(_download_previews(store, own_files, out), curves, recommendation)


def glimpse_of_result(result: Result, folder: Path) -> Glimpse:
    """Return the glimpse of a job whose result has been downloaded to the folder. The store is not used."""
    metrics_file = folder / _METRICS_FILE
    previews = [StoredPreview.model_validate(preview) for preview in result.get("samples") or []]
    return Glimpse(
        sorted(previews, key=lambda preview: preview.step),
        read_metrics(metrics_file.read_bytes() if metrics_file.exists() else b""),
        Recommendation(step=result.get("recommended_step"), advice=result.get("advice")),
    )


def append_loss(job_folder: JobFolder, step: int, loss: float) -> None:
    """Record a loss from a progress report, so that the curve can extend past the job's last save."""
    with contextlib.suppress(OSError), job_folder.losses_file.open("a") as file:
        file.write(json.dumps({"step": step, "loss": loss}) + "\n")


def _download_previews(store: JobStore, own_files: OwnFiles, out: Path) -> list[StoredPreview]:
    key_by_slot = {}  # A slot is a step and the index of a prompt.
    disowned = {key for attempt in own_files.all_attempts for key in attempt.disowned_previews}
    for key in sorted(set(store.keys("samples")) - disowned):
        slot = parse_preview_key(key)
        if slot:
            key_by_slot[slot] = key
    selected = first_and_last_previews(sorted(key_by_slot.items()))
    new_files = {key: out / key for _, key in selected if not (out / key).exists()}
    if new_files:
        store.get(new_files)

    latest_prompts = next((attempt.prompts for attempt in reversed(own_files.claims) if attempt.prompts), [])
    prompt_by_index = dict(enumerate(latest_prompts))
    return [
        StoredPreview(file=key, step=step, prompt=prompt_by_index.get(index, ""))
        for (step, index), key in selected
        if (out / key).exists()
    ]


def _curves(metrics: bytes, job_folder: JobFolder) -> dict[str, Curve]:
    """Parse the stored curves. They end at the last save, so the losses that were polled since then are added."""
    curves = read_metrics(metrics)
    losses = curves.setdefault("loss", [])
    try:
        polled_curves = read_metrics(job_folder.losses_file.read_bytes())
    except FileNotFoundError:
        return curves
    last_stored_step = losses[-1][0] if losses else 0
    loss_by_step = dict(polled_curves.get("loss", []))
    losses.extend(sorted((step, loss) for step, loss in loss_by_step.items() if step > last_stored_step))
    return curves
