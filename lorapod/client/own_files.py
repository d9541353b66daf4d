"""Which of the files under a job's name are proved to be that job's.

A name is no proof, since another job may have had it first. The proof starts from an attempt that one of the job's
runs made, and in which a worker claimed the name. Whatever has that attempt's fingerprint is the same job's.
"""

from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.core.results import Result
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.records import RECORD_FIELDS, StoredAttempt, StoredResult, StoredSave
from lorapod.run_state.fingerprint import differences
from lorapod.run_state.recommendation import with_current_choice
from lorapod.run_state.saves import OwnRecords


class OwnFiles:
    """One job's part of its folder in the store, at the time when this object was made."""

    def __init__(self, record: JobRecord, store: JobStore) -> None:
        self._record = record
        self._store = store
        self._job_ids = record.worker_job_ids
        self.all_attempts = store.attempts()  # including those of other jobs
        self._claims = [attempt for attempt in self.all_attempts if attempt.claim]
        self._claims.sort(key=lambda attempt: attempt.rank)
        self._fingerprint = self._proved_fingerprint()

    @property
    def is_proved(self) -> bool:
        """Whether a worker has shown that the job owns its name, or did own it."""
        return self._fingerprint is not None

    @property
    def claims(self) -> list[StoredAttempt]:
        """The attempts that have claimed the name for this job, whoever started them. The latest is last."""
        return [attempt for attempt in self._claims if self._is_same_job(attempt.fingerprint)]

    @property
    def had_other_owner(self) -> bool:
        return len(self.claims) < len(self._claims)

    @property
    def has_lost_name(self) -> bool:
        """Whether the job once owned its name, and another job has since saved under it."""
        latest = self._claims[-1] if self.is_proved and self._claims else None
        return bool(latest and latest.save and not self._is_same_job(latest.fingerprint))

    @property
    def owns_folder(self) -> bool:
        """Whether the files that do not name their job are this job's: previews, curves, the log and the report."""
        if not self.is_proved:
            return False
        if self._claims and not self._is_same_job(self._claims[-1].fingerprint):
            return False
        # An earlier owner's files stay until this job's first save replaces them.
        return not self.had_other_owner or any(attempt.save for attempt in self.claims)

    @property
    def owns_log(self) -> bool:
        """Whether the log is this job's. A job that fails before its claim leaves one, if the name has no owner."""
        is_alone = all(attempt.job_id in self._job_ids for attempt in self.all_attempts)
        return self.owns_folder or (is_alone and any(attempt.ended for attempt in self.all_attempts))

    def newest_save(self) -> StoredSave | None:
        """Return the save with the most steps, including one that a pod has recovered from its volume.

        If several attempts have saved that step, the latest has overwritten the files of the others.
        """
        saves = [attempt.save and self._with_current_choice(attempt.save) for attempt in reversed(self.claims)]
        saves += [run.recovered for run in self._record.runs]
        return max(filter(None, saves), key=lambda save: (save.step, save.final), default=None)

    def has_no_save_after(self, step: int) -> bool:
        """Tell whether the job is proved, and its own runs have saved no later step. A cancelled one may save late."""
        saves = [attempt.save for attempt in self.claims if attempt.job_id in self._job_ids]
        return self.is_proved and not any(save and save.step > step for save in saves)

    def final_save_after(self, step: int) -> StoredSave | None:
        """Return a later final save that is whole in the store, even if its worker was lost before it could say so."""
        for attempt in reversed(self.claims):
            save = attempt.announced_save
            if save is None or save.step < step:
                continue
            is_newer = save.step > step or save != attempt.save  # A worker that resumes may write the same step again.
            if is_newer and self._store.holds(save.loras + save.picks):
                return self._with_current_choice(save)
        return None

    def save_that_overwrote(self, result: Result) -> StoredSave | None:
        """Return the save of an attempt that has trained the result's step again, if the store now holds its files."""
        checksums = {lora["file"]: lora["sha256"] for lora in result.get("last_loras") or result["loras"]}
        for attempt in reversed(self.claims):
            save = attempt.save
            if save is None or save.step != result["steps_done"]:
                continue
            differs = any(checksums.get(lora.file, lora.sha256) != lora.sha256 for lora in save.loras)
            is_stored = differs and self._store.holds(save.loras + save.picks)
            return self._with_current_choice(save) if is_stored else None
        return None

    def result(self) -> Result | None:
        """Return the store's result, if it is this job's."""
        stored = self._store.result() if self.is_proved else None
        if stored and self._is_same_job(stored.fingerprint):
            return as_result(stored)
        return None

    def records(self) -> OwnRecords | None:
        """Return the records that describe the job's saves, if it has ever owned its name."""
        if self._fingerprint is None:
            return None
        return OwnRecords.of(self._record.name, self._fingerprint, self.all_attempts, self._store.result())

    def _with_current_choice(self, save: StoredSave) -> StoredSave:
        records = OwnRecords.of(self._record.name, self._fingerprint or {}, self.all_attempts, None)
        return with_current_choice(save, records.scores)

    def _is_same_job(self, fingerprint: Fingerprint) -> bool:
        return self._fingerprint is not None and not differences(fingerprint, self._fingerprint)

    def _proved_fingerprint(self) -> Fingerprint | None:
        for attempt in reversed(self._claims):
            if attempt.job_id in self._job_ids:
                return attempt.fingerprint

        # A worker that returns a finished job's result again makes no attempt. The checksums then are the proof.
        result = self._record.result
        if not (result and result.get("finished")):
            return None
        stored = self._store.result()
        if stored and [lora.sha256 for lora in stored.loras] == [lora["sha256"] for lora in result["loras"]]:
            return stored.fingerprint
        return None


def newest_result(record: JobRecord, own_files: OwnFiles, store: JobStore) -> Result:
    """Return the result that has the job's newest LoRAs."""
    result = _newest_recorded_result(record, own_files, store)
    if result["finished"]:
        return result
    later_save = own_files.final_save_after(result["steps_done"]) or own_files.save_that_overwrote(result)
    return result_from_save(record, later_save) if later_save else result


def _newest_recorded_result(record: JobRecord, own_files: OwnFiles, store: JobStore) -> Result:
    """Return the job's last result if that has its LoRAs. Otherwise return its newest result or save in the store."""
    last_result = record.result if record.state in ("finished", "stopped") else None
    is_current = last_result and (last_result["finished"] or own_files.has_no_save_after(last_result["steps_done"]))
    if last_result and last_result["loras"] and is_current:
        return last_result
    if not own_files.all_attempts:
        store.require_visible()
    newest = result_from_save(record, own_files.newest_save())
    stored_result = own_files.result() or {}
    if stored_result.get("steps_done", -1) >= newest["steps_done"] and not newest["finished"]:
        newest = stored_result
    if last_result and not (last_result["loras"] or newest["loras"]):
        return last_result
    return newest


def result_of_attempt(store: JobStore, attempt: StoredAttempt) -> Result | None:
    """Return the store's result, if that attempt wrote it. It may be an earlier attempt's, or another job's."""
    stored = store.result() if attempt.ended else None
    if stored is None or differences(stored.fingerprint, attempt.fingerprint):
        return None
    # Before its claim an attempt knows only a part of its fingerprint, which other jobs may share.
    if not attempt.claim and (stored.loras or stored.fingerprint != attempt.fingerprint):
        return None
    result = as_result(stored)
    ended_by = result.get("stop_reason") or result.get("code")
    return result if ended_by == attempt.ended else None


def result_from_save(record: JobRecord, save: StoredSave | None) -> Result:
    """Build the result of a job whose worker has left none. Only a recovered final save counts as finished.

    After any other final save, a worker still has the result and the report to make.
    """
    loras = []
    last_loras = []
    if save:
        loras = [lora.model_dump(exclude_none=True) for lora in save.picks or save.loras]
    if save and save.picks:
        last_loras = [lora.model_dump(exclude_none=True) for lora in save.loras]
    warnings = []
    recovered_folder = record.recovered_folder_of({"loras": loras, "last_loras": last_loras})
    if recovered_folder:
        warnings.append(
            "This LoRA was recovered from its pod, so it has no report. It is in the store under "
            f"{record.name}/{recovered_folder}, with any other saves that the store lacked."
        )
    finished = bool(recovered_folder and save and save.final)
    return {
        "samples": [],
        "recommended_step": None,
        "advice": None,
        "last_loras": last_loras if recovered_folder else [],
        "report": None,
        "warnings": warnings,
        "status": "success",
        "job_name": record.name,
        "model": record.model,
        "store": record.store.url,
        "loras": loras,
        "steps_done": save.step if save else 0,
        "steps_total": record.steps_total,
        "finished": finished,
        "stop_reason": "completed" if finished else "terminated",
    }


def as_result(stored: StoredResult) -> Result:
    """Return a stored result as a worker returns it."""
    return stored.model_dump(exclude=RECORD_FIELDS, exclude_unset=True)
