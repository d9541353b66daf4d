"""The quote, the checks and the changes to its record that resuming an ended job takes."""

import math
import re
from typing import Any

from lorapod.client.drivers.endpoint import MAX_RUN_SECONDS
from lorapod.client.job_folders import JobFolder
from lorapod.client.job_records import JobRecord, JobRequests
from lorapod.client.job_store import JobStore
from lorapod.client.offers.default_cap import cap_for_more_time
from lorapod.client.own_files import OwnFiles
from lorapod.client.status import Status, status_of
from lorapod.client.submissions import missing_dataset_error
from lorapod.client.uploads import keys_in
from lorapod.config.request import parse_request
from lorapod.core.advice import param_name, param_with_flag
from lorapod.core.errors import JobError
from lorapod.core.units import format_usd
from lorapod.formats.records import INPUT_PREFIX, RESUME_FOLDER
from lorapod.formats.submission import inline_key
from lorapod.hardware.gpu_table import HIGHEST_LIST_USD_PER_HOUR

_PER_STEP_PARTS = ("training", "previews")  # These parts of a quote grow with the number of steps.


def require_own_job(record: JobRecord) -> None:
    """Raise for a job that was found in RunPod's list of pods. This computer has neither its request nor its quote.

    The same holds for one that was found in a store without its request. Nor can a deleted job be resumed.
    """
    if record.is_deleted:
        raise JobError("conflict", f"{record.name} was deleted from its store. To train it again, submit it again.")
    if not record.quote:
        raise JobError("invalid_request", f"{record.name} was started on another computer. Resume the job there.")


def total_steps(record: JobRecord, steps: int | str | None) -> int | None:
    """Return the total that `steps` asks for. Text such as "+500" adds to the job's total."""
    added = re.fullmatch(r"\s*\+\s*(\d{1,15})\s*", steps) if isinstance(steps, str) else None
    if added:
        steps = _current_total(record) + int(added[1])
    return parse_request({"params": {"steps": steps}}, {}).params.steps


def require_more_training(record: JobRecord, steps: int | None, max_cost_usd: float | None) -> None:
    """Raise if the resumed job would train nothing new. `steps` is its new total."""
    _require_more_steps(record, steps)
    _require_higher_cap(record, max_cost_usd)


def resume_problems(record: JobRecord, steps: int | str | None, max_cost_usd: float | None) -> dict[str, str]:
    """Return what `require_more_training` has against each of "steps" and "max_cost_usd"."""
    checks = {
        "steps": lambda: _require_more_steps(record, total_steps(record, steps)),
        "max_cost_usd": lambda: _require_higher_cap(record, max_cost_usd),
    }
    problems = {}
    for param, check in checks.items():
        try:
            check()
        except JobError as error:
            problems[param] = str(error)
    return problems


def require_steps_after(record: JobRecord, steps: int | None, saved_step: int) -> None:
    """Raise if a new total is no more than the step of a save."""
    # A job that was lost after its last step keeps its total, and is resumed to get its final LoRA and its report.
    if steps and steps != record.steps_total and steps <= saved_step:
        raise JobError(
            "invalid_request",
            f"{record.name} has already trained {saved_step:,} steps, so a total of {steps:,} would train nothing. "
            f"{_how_to_add_steps()}",
        )


def require_own_name(record: JobRecord, own_files: OwnFiles) -> None:
    """Raise if a worker would refuse the job, because another job has taken its name in the store."""
    if own_files.has_lost_name:
        raise JobError(
            "conflict",
            f"Another job has saved under the name {record.name} since this one ended, so it cannot be resumed. "
            "Train it again under another name.",
        )


def require_inputs(job_folder: JobFolder, record: JobRecord, store: JobStore) -> None:
    """Raise if the job's uploads have left the store, and only the computer that sent them has copies."""
    params = job_folder.read_requests().sent["params"]
    has_lost_inline = record.has_inline_dataset and "dataset_files" not in params
    if not (has_lost_inline or any(run.is_adopted for run in record.runs)):
        return
    needed = set(keys_in(params))
    if has_lost_inline:
        needed.add(inline_key(record.digest))
    needed -= {f"{RESUME_FOLDER}/{path.name}" for path in job_folder.path.glob(f"*/{INPUT_PREFIX}*")}
    if needed and not needed <= set(store.keys(f"{INPUT_PREFIX}*")):
        raise missing_dataset_error(record)


def saved_step(status: Status) -> int:
    """Return the step of the job's last save. A job that has failed may have trained beyond it."""
    return status.step if status.stored_step is None else status.stored_step


def quote_remaining(record: JobRecord, steps_done: int, new_total: int | None) -> dict[str, Any]:
    """Return the job's quote, with its training and previews scaled to the steps that are left."""
    quoted_steps = record.steps_total or 1
    steps_left = max(0, (new_total or quoted_steps) - steps_done)
    share_left = steps_left / quoted_steps
    seconds = 0
    for part, part_seconds in record.quote["parts"].items():
        seconds += part_seconds * share_left if part in _PER_STEP_PARTS else part_seconds
    usd_per_hour = record.quote["usd_per_hour"]
    usd = None if usd_per_hour is None else round(usd_per_hour * seconds / 3600, 4)
    return {"seconds": round(seconds, 1), "usd": usd, "usd_per_hour": usd_per_hour}


def cap_after_resume(record: JobRecord, steps: int | None, now: float) -> float | None:
    """Return the cap of a job that is resumed with no new one.

    The user's own cap stays. A default cap starts afresh, and grows if more steps are left than were first quoted.
    """
    if not record.default_cap_usd:
        return record.max_cost_usd
    status = status_of(record, now)
    more_seconds = max(0, quote_remaining(record, saved_step(status), steps)["seconds"] - record.quote["seconds"])
    growth = cap_for_more_time(more_seconds, record.quote["usd_per_hour"] or HIGHEST_LIST_USD_PER_HOUR)
    spent = max(status.usd or 0, record.usd(now))
    cap = math.ceil(100 * (spent + record.default_cap_usd + growth)) / 100
    return max(cap, record.max_cost_usd or 0)


def reopen_job(
    job_folder: JobFolder, record: JobRecord, *, steps: int | None, max_cost_usd: float | None, now: float
) -> None:
    """Apply the new limits to an ended job, and mark it as needing a run. The caller holds the record's lock."""
    requests = job_folder.read_requests()
    status = status_of(record, now)
    has_default_cap = bool(record.default_cap_usd) and max_cost_usd is None
    new_limits = {"steps": steps, "max_cost_usd": max_cost_usd}
    changes: dict[str, Any] = {key: value for key, value in new_limits.items() if value is not None}
    params = parse_request({"params": changes}, {}).params
    cap = params.max_cost_usd
    if has_default_cap:
        cap = cap_after_resume(record, params.steps, now)
        changes["max_cost_usd"] = cap
    require_more_training(record, params.steps, max_cost_usd)
    requests.sent["params"] |= changes
    _extend_run_time(record, requests, cap)
    job_folder.write_requests(requests)
    job_folder.forget_cancel()

    if params.steps and record.steps_total:  # The record's quote always covers all of the job's steps.
        for part in _PER_STEP_PARTS:
            record.quote["parts"][part] *= params.steps / record.steps_total
    record.steps_total = params.steps or record.steps_total
    record.max_cost_usd = cap or record.max_cost_usd
    if not has_default_cap:
        record.default_cap_usd = None
    record.progress = {key: record.progress.get(key) for key in ("usd", "tracking_url")}
    record.progress |= {"step": saved_step(status), "stored_step": status.stored_step}
    record.state = "paused"
    record.result = None
    record.began = now
    record.stop_asked = None
    record.next_try = 0
    record.first_number = 0
    record.is_end_shared = False


def _extend_run_time(record: JobRecord, requests: JobRequests, new_cap: float | None) -> None:
    """Lengthen an endpoint's runs by the time that a higher cap buys, unless the user has chosen their length."""
    params = requests.sent["params"]
    is_chosen = (requests.asked.get("params") or {}).get("max_seconds")
    if record.where != "endpoint" or is_chosen or not (new_cap and record.max_cost_usd and params.get("usd_per_hour")):
        return
    more_seconds = 3600 * max(0, new_cap - record.max_cost_usd) / float(params["usd_per_hour"])
    params["max_seconds"] = min(MAX_RUN_SECONDS, round(params["max_seconds"] + more_seconds))


def _current_total(record: JobRecord) -> int:
    """Return the job's total steps. A finished job that was sent again with fewer has done more than it asks for."""
    return max(record.steps_total or 0, (record.result or {}).get("steps_done") or 0)


def _require_more_steps(record: JobRecord, steps: int | None) -> None:
    if record.state == "finished" and (record.result or {}).get("stop_reason") == "early_stop":
        raise JobError(
            "invalid_request",
            f"{record.name} stopped early because it had begun to memorise, so more steps would train nothing. To "
            "train it further, start it again under the same name with validation.patience set to 0.",
        )
    total = _current_total(record)
    if record.state == "finished" and (steps or 0) <= total:
        raise JobError(
            "invalid_request",
            f"{record.name} has finished. To train it further, resume with more than {total:,} steps. "
            f"{_how_to_add_steps()}",
        )
    require_steps_after(record, steps, status_of(record, 0).stored_step or 0)


def _how_to_add_steps() -> str:
    return f"To raise the total by 500, set {param_name('steps')} to +500."


def _require_higher_cap(record: JobRecord, max_cost_usd: float | None) -> None:
    cap = parse_request({"params": {"max_cost_usd": max_cost_usd}}, {}).params.max_cost_usd
    if cap is None and record.default_cap_usd:  # A default cap is raised by itself.
        return
    how_to_raise = f"To resume, raise {param_with_flag('max_cost_usd')} above"
    stopped_at_cap = (record.result or {}).get("stop_reason") == "cost_cap"
    if stopped_at_cap and (cap or 0) <= (record.max_cost_usd or 0):
        # A worker's settings can force a cap that the client never learns.
        old_cap = f"${record.max_cost_usd:g}" if record.max_cost_usd else "the cap in the worker's settings"
        raise JobError("invalid_request", f"{record.name} has reached its spending cap. {how_to_raise} {old_cap}.")
    spent = status_of(record, 0).usd or 0
    if cap is not None and cap <= spent:
        raise JobError(
            "invalid_request",
            f"The cap includes what {record.name} has already cost. {how_to_raise} {format_usd(spent)}.",
        )
