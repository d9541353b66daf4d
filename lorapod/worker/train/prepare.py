"""From a checked request to a trainer that is ready to start, or to the result of a job that has finished before.

The job's fingerprint is compared with the store's part by part, so that a conflict shows as early as it can.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lorapod.config.presets import Block
from lorapod.config.samples import previews_of
from lorapod.core.errors import JobError
from lorapod.core.urls import is_link
from lorapod.data.items import Item, ScannedDataset
from lorapod.formats import events, records
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.lora_file import pretrained_files
from lorapod.formats.output_folder import checkpoints_among
from lorapod.formats.records import StoredResult
from lorapod.hardware import nvml
from lorapod.hardware.device import card_of, choose_device
from lorapod.hardware.machine import this_machine
from lorapod.planning import precompile
from lorapod.planning.job_plan import workload_of
from lorapod.preflight import plan
from lorapod.preflight.dataset import SourceGoneError, fetch_and_scan, sources_digest, sources_of, with_pretrained
from lorapod.preflight.stored_inputs import with_stored_inputs
from lorapod.preflight.validate import CheckedJob, PreparedJob, with_datasets
from lorapod.run_state import fingerprint
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.download_task import WeightsTask, local_paths, provide_weights
from lorapod.weights.verify import check_weights
from lorapod.worker.backends.launch import Launch, extra_components, require_trainer, write_launch
from lorapod.worker.train import budget, failures, restore
from lorapod.worker.train.captions import key_of, lacking, save_captions, with_captions, write_captions
from lorapod.worker.train.session import Attempt


@dataclass(kw_only=True)
class _Data:
    checked: CheckedJob
    block: Block  # with its sources fetched
    datasets: list[ScannedDataset]  # with the captions of their own files
    digests: dict[Path, str]
    written: dict[Item, str]  # automatic captions
    unwritten: list[Item]


async def set_up(attempt: Attempt) -> Launch | StoredResult:
    checked, settings = attempt.job, attempt.context.settings
    attempt.context.standby.prepare(settings)
    attempt.sources = {"data": sources_digest(checked), "weights": fingerprint.weights_by_name(checked.process.model)}
    data = None
    if finished := await budget.read_store(attempt):
        data, is_same = await _compare_with_finished(attempt, finished)
        attempt.record.add(events.Phase(name="restoring"))
        if is_same and await restore.restore_result(
            attempt.ledger, attempt.outputs, finished, attempt.record.warn, in_place=attempt.in_place
        ):
            if data:
                await _keep_captions(attempt, data)
            return finished
    is_far = any(is_link(source) for source, _ in sources_of(checked.block))
    if budget.has_reached_cap(attempt) and not is_far:  # a download would be spent past the cap
        data = data or await _read_data(attempt)
    await budget.begin_writing(attempt)
    attempt.stack.callback(attempt.read_ahead.stop)
    attempt.read_ahead.start(lambda: _order(attempt).parts(settings))

    # A fault of the dataset is the likeliest, so it is sought first, unless that takes a download.
    device = _ready_device(attempt) if is_far else None
    data = data or await _read_data(attempt)
    device = device or _ready_device(attempt)
    attempt.setup = failures.setup_of(attempt, checked)
    failures.check_retry_limit(attempt)
    assert isinstance(attempt.job, PreparedJob)
    order = await asyncio.to_thread(plan.plan_early, settings, attempt.job, this_machine(device))
    ahead = _compile_ahead(attempt, order)
    weights = await _find_weights(attempt)
    if data.unwritten:
        if ahead:  # the captioner needs the GPU to itself; what has been compiled stays in Inductor's cache
            ahead.stop()
        attempt.record.add(events.Phase(name="captioning"))
        data.written |= await write_captions(data.unwritten, device, attempt.folder, attempt.context)
        ahead = _compile_ahead(attempt, order)
        await _compare_data(attempt, data)

    await _take_over(attempt, data)
    job = attempt.job
    assert isinstance(job, PreparedJob)
    left = attempt.deadline.left()
    seconds_left = round(left) if math.isfinite(left) else None
    process = job.process.model_copy(update={"seconds_left": seconds_left})
    workload = workload_of(job.model, process, job.datasets, weights, attempt.outputs.checkpoints())
    machine = precompile.without_precompile(this_machine(device), ahead.folder if ahead else None)
    planned = await plan.plan_for(attempt.context.settings, workload, machine, attempt.context.stop)
    if ahead and not (planned.fit and ahead.serves(settings, planned.fit)):
        ahead.stop()
        ahead = None
    attempt.stack.enter_context(in_use(settings, planned.weights.values()))
    attempt.record.plan = planned.fit.plan.model_dump() if planned.fit else dict(planned.peer_values)
    launch = await asyncio.to_thread(
        write_launch,
        settings,
        job,
        device,
        weights,
        attempt.folder,
        planned=planned,
        seconds_left=seconds_left,
        fingerprint=attempt.ledger.own.fingerprint,
    )
    attempt.record.warn(*job.warnings, *launch.warnings)
    return replace(launch, precompile=ahead)


def _compile_ahead(attempt: Attempt, order: precompile.PrecompileTask | None) -> precompile.Precompile | None:
    return attempt.stack.enter_context(precompile.precompiling(attempt.context.settings, order)) if order else None


async def _compare_with_finished(attempt: Attempt, finished: StoredResult) -> tuple[_Data | None, bool]:
    """Whether the result may be handed out again. Where the request names its data or weights as that job's did,
    and they are not to be had, that is taken for proof: links expire, and weights take paid minutes."""
    try:
        data = await _read_data(attempt)
    except JobError as error:
        is_gone = isinstance(error, SourceGoneError) or error.code == "weights"
        if not is_gone or finished.sources.get("data") != attempt.sources["data"]:
            raise
        attempt.record.warn(f"The data was not compared with that of the finished job, as it cannot be read. {error}")
        data = None
    parts = _order(attempt).parts(attempt.context.settings)
    at_hand = await asyncio.to_thread(local_paths, parts)
    if at_hand or finished.sources.get("weights") != attempt.sources["weights"]:
        await _find_weights(attempt)
    same = not fingerprint.differences(finished.fingerprint, attempt.ledger.own.fingerprint)
    return data, same and not (data and data.unwritten)


async def _read_data(attempt: Attempt) -> _Data:
    context = attempt.context
    attempt.record.add(events.Phase(name="dataset"))
    checked = await with_stored_inputs(attempt.job, attempt.ledger.store, attempt.folder / "dataset" / "stored")
    block, datasets = await fetch_and_scan(checked, attempt.folder / "dataset", context.settings, context.stop)
    block = await with_pretrained(block, attempt.folder / "dataset" / "pretrained", context.stop)
    digests = await asyncio.to_thread(fingerprint.file_digests, datasets)
    keys = {i: key_of(i, digests) for i in lacking(datasets, checked.params.caption or "files")}
    stored = attempt.ledger.captions
    data = _Data(
        checked=checked,
        block=block,
        datasets=datasets,
        digests=digests,
        written={item: stored[key] for item, key in keys.items() if key in stored},
        unwritten=[item for item, key in keys.items() if key not in stored],
    )
    await _compare_data(attempt, data)
    return data


async def _compare_data(attempt: Attempt, data: _Data) -> None:
    def prepare() -> tuple[PreparedJob, Fingerprint]:
        datasets = with_captions(data.datasets, data.written)
        job = with_datasets(attempt.context.settings, data.checked, data.block, datasets)
        pretrained = pretrained_files(job.model, job.process).values()
        return job, fingerprint.of_data(job.process, datasets, data.digests, pretrained)

    attempt.job, part = await asyncio.to_thread(prepare)
    if any(item not in data.written for item in data.unwritten):
        del part["captions"]
    attempt.ledger.require_same(part)


def _ready_device(attempt: Attempt) -> str:
    """Raises if this worker cannot run the job."""
    job, settings = attempt.job, attempt.context.settings
    require_trainer(settings)
    device, on_cpu = choose_device(job.model, job.process)
    card = card_of(device)
    if card and settings.own_trainer:  # a checkout may have another torch
        nvml.require_driver(card)
    attempt.outputs.require_writable()
    attempt.record.device, attempt.record.gpu = device, card.name if card else None
    attempt.record.warn(*on_cpu)
    return device


def _order(attempt: Attempt) -> WeightsTask:
    job = attempt.job
    extra = extra_components(attempt.context.settings, job.model)
    return WeightsTask(model=job.model.key, base=job.process.model, extra=extra)


async def _find_weights(attempt: Attempt) -> Mapping[str, Path]:
    job, context = attempt.job, attempt.context
    attempt.record.add(events.Phase(name="weights"))
    weights = await provide_weights(context.settings, _order(attempt), context.stop)
    attempt.stack.enter_context(in_use(context.settings, weights.values()))
    attempt.record.warn(*check_weights(job.model, job.process.model, weights))
    attempt.ledger.require_same(await asyncio.to_thread(fingerprint.of_weights, job.model, job.process.model, weights))
    return weights


async def _take_over(attempt: Attempt, data: _Data) -> None:
    """Claim the name, and bring back what earlier attempts have stored."""
    job, ledger, outputs, record = attempt.job, attempt.ledger, attempt.outputs, attempt.record
    record.add(events.Phase(name="restoring"))
    ledger.own.prompts = [preview.prompt[: records.LONGEST_PROMPT] for preview in previews_of(job.model, job.process)]
    await ledger.claim()
    await ledger.store.tidy()
    if not attempt.context.settings.own_trainer:
        step = outputs.newest_step() if attempt.in_place else await restore.restore_loras(ledger, outputs, record.warn)
        record.add(events.Resumed(step=step))
    elif attempt.in_place:  # the trainer checks them itself
        step = max(checkpoints_among(ledger.keys), default=0)
    else:
        step = await restore.restore_checkpoint(ledger, outputs, record.warn, callers_folder=job.callers_folder)
    if ledger.guarded:
        attempt.mirror.previews, stale = await restore.restore_previews(ledger, outputs, step)
        attempt.mirror.stale = [] if attempt.in_place else stale
        for at, index, path in outputs.samples():  # drawn on this worker, and never sent
            if 0 < step >= at and (at, index) not in attempt.mirror.previews and index < len(ledger.own.prompts):
                attempt.mirror.add(events.Sample(path=str(path), step=at, prompt=ledger.own.prompts[index]))
    files = await _keep_captions(attempt, data)
    if data.unwritten:  # before any checkpoint, as another captioner might word them otherwise
        captions = {key_of(item, data.digests): text for item, text in data.written.items()}
        await ledger.put({records.CAPTIONS: records.StoredCaptions(captions=captions).dump()})
    if files and (data.unwritten or not step):
        try:
            await ledger.put({outputs.key(path): path for path in files})
        except JobError as error:  # the Hub takes 10,000 files a folder
            record.warn(f"The automatic captions are not all in the store. {error}")


async def _keep_captions(attempt: Attempt, data: _Data) -> list[Path]:
    if data.written:
        attempt.record.captions = attempt.outputs.captions
    return await asyncio.to_thread(save_captions, data.datasets, data.written, attempt.outputs.captions)
