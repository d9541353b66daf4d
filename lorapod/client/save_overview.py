"""A job's saves together with their previews, for choosing among them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.client.download import validated_saves
from lorapod.client.job import Job
from lorapod.client.job_folders import JobHistory
from lorapod.client.own_files import OwnFiles
from lorapod.core.results import Result
from lorapod.formats.output_folder import parse_preview_key
from lorapod.formats.records import Save, SavedLora, StoredPreview
from lorapod.run_state.recommendation import Recommendation
from lorapod.run_state.saves import save_of_result


@dataclass(frozen=True)
class SaveOverview:
    """The saves, oldest first, and those of the previews that are on this computer. Step 0 is before training."""

    saves: list[Save] = field(default_factory=list)
    previews: list[StoredPreview] = field(default_factory=list)
    recommendation: Recommendation = field(default_factory=Recommendation)

    @property
    def best_save(self) -> Save | None:
        """The recommended save, or without scores the newest."""
        recommended = [save for save in self.saves if save.step == self.recommendation.step]
        return next(reversed(recommended or self.saves), None)

    def previews_at(self, step: int) -> list[StoredPreview]:
        return [preview for preview in self.previews if preview.step == step]


def known_overview(result: Result | None, find_file: Callable[[str], Path | None]) -> SaveOverview:
    """Return what a job's result says, without asking the store. A preview counts if `find_file` has it."""
    if not result:
        return SaveOverview()
    saves = validated_saves(result)
    last_save = save_of_result(result)
    if last_save and not saves:
        saves = [Save(step=last_save.step, loras=[SavedLora.of(lora, last_save.step) for lora in last_save.loras])]
    previews = [StoredPreview.model_validate(preview) for preview in result.get("samples") or []]
    recommendation = Recommendation(result.get("recommended_step"), result.get("advice"))
    return SaveOverview(saves, [preview for preview in previews if find_file(preview.file)], recommendation)


def read_overview(job: Job, home: Path, folder: Path) -> SaveOverview:
    """Read the saves from the store, and download the previews of all of them to `folder`."""
    found = job.compare_saves()
    saves = validated_saves(found)
    recommendation = Recommendation(found["recommended_step"], found["advice"])
    job_folder = JobHistory(home).find(job.id)
    if job_folder is None:  # It has just been deleted.
        return SaveOverview()
    record = job_folder.read()
    own_files = OwnFiles(record, job.store())
    if not own_files.owns_folder:
        return SaveOverview(saves, [], recommendation)

    steps = {0, *(save.step for save in saves)}
    disowned = {key for attempt in own_files.all_attempts for key in attempt.disowned_previews}
    recorded_prompts = {preview["file"]: preview["prompt"] for preview in (record.result or {}).get("samples") or []}
    by_slot = {}
    for key in sorted(set(job.store().keys("samples")) - disowned):
        slot = parse_preview_key(key)
        if slot and slot[0] in steps:
            prompt = recorded_prompts.get(key) or _prompt_of(own_files, *slot)
            by_slot[slot] = StoredPreview(file=key, step=slot[0], prompt=prompt)
    previews = [by_slot[slot] for slot in sorted(by_slot)]
    missing = {preview.file: folder / preview.file for preview in previews if not (folder / preview.file).exists()}
    if missing:
        job.store().get(missing)
    return SaveOverview(saves, [preview for preview in previews if (folder / preview.file).exists()], recommendation)


def _prompt_of(own_files: OwnFiles, step: int, index: int) -> str:
    """Return a preview's prompt. A job that was resumed may have had other prompts before."""
    authors = [attempt for attempt in own_files.claims if attempt.prompts and attempt.from_step < max(step, 1)]
    prompts = authors[-1].prompts if authors else []
    return prompts[index] if index < len(prompts) else ""
