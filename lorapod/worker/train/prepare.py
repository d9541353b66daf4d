"""The stages between reading the dataset and starting the trainer: device, weights, claim and plan."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorapod.bootstrap import trainer
from lorapod.config.presets import has_own_prompts
from lorapod.config.samples import previews_of
from lorapod.core.cancellation import run_uninterrupted
from lorapod.core.errors import JobError
from lorapod.formats import events, records
from lorapod.formats.checkpoint import Fingerprint
from lorapod.hardware.device import choose_device, gpu_of_device
from lorapod.hardware.machine import this_machine
from lorapod.planning.job_plan import workload_of
from lorapod.planning.precompile import Precompile, PrecompileTask, precompiling, without_precompile
from lorapod.preflight.validate import CheckedJob, PreparedJob
from lorapod.run_state import fingerprint, scratch
from lorapod.run_state.job_settings import settings_to_store
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.download_task import WeightsTask, provide_weights
from lorapod.weights.verify import check_weights
from lorapod.worker.backends.base import Launch
from lorapod.worker.train import captions, install
from lorapod.worker.train.dataset import JobDataset, save_caption_files
from lorapod.worker.train.session import Session


@dataclass(frozen=True, kw_only=True)
class JobWeights:
    """A job's base weights on this machine."""

    paths: Mapping[str, Path]  # by component
    fingerprint: Fingerprint  # the weights' part


def weights_task(session: Session, job: CheckedJob) -> WeightsTask:
    """Describe the weights that the job needs."""
    extra = session.backend.extra_components(job.model)
    return WeightsTask(model=job.model.key, base=job.process.model, extra=extra)


def start_read_ahead(session: Session, job: CheckedJob) -> None:
    """Start reading the weights that are on this machine into the page cache."""
    session.read_ahead.start(lambda: weights_task(session, job).parts(session.settings))


def check_device(session: Session, job: CheckedJob) -> str:
    """Return the device to train on. Raise if this worker's trainer, GPU or output folder cannot serve the job."""
    trainer_folder = session.settings.ai_toolkit_dir
    if not (trainer_folder / "run.py").is_file():
        raise JobError(
            "trainer",
            f"AI_TOOLKIT_DIR {trainer_folder} has no run.py. Correct the path, or unset it to use lorapod's trainer.",
        )
    device, warnings = choose_device(job.model, job.process)
    gpu = gpu_of_device(device)
    if gpu:
        session.backend.check_gpu(gpu)
    session.outputs.require_writable()
    session.progress.device = device
    session.progress.gpu_name = gpu.name if gpu else None
    session.progress.warn(*warnings)
    return device


async def plan_early(session: Session, job: PreparedJob, device: str) -> PrecompileTask | None:
    """Raise if the job cannot fit, before its weights are downloaded. Return what could be compiled meanwhile."""
    gpu = gpu_of_device(device)
    if gpu and not gpu.reports_memory and session.backend.is_builtin:  # only torch can measure such a GPU
        await install.wait_for_trainer(session)
    return await asyncio.to_thread(session.backend.plan_early, job, this_machine(device))


def start_precompile(session: Session, task: PrecompileTask | None) -> Precompile | None:
    """Start the processes that compile ahead of the trainer, if it is installed and the job gains from them."""
    if task is None or not trainer.is_installed():
        return None
    return session.cleanup.enter_context(precompiling(session.settings, task))


async def fetch_weights_and_precompile(
    session: Session, job: CheckedJob, task: PrecompileTask | None
) -> tuple[JobWeights, Precompile | None]:
    """Fetch the weights. Start compiling as soon as the trainer is installed, if that is before they are here."""
    if not session.backend.is_builtin or trainer.is_installed():
        precompile = start_precompile(session, task)
        return await fetch_weights(session, job), precompile
    download = asyncio.create_task(fetch_weights(session, job))
    try:
        await install.wait_for_trainer_during(session, download)
        precompile = start_precompile(session, task)
        return await asyncio.shield(download), precompile
    finally:
        download.cancel()
        await run_uninterrupted(asyncio.gather(download, return_exceptions=True))


async def fetch_weights(session: Session, job: CheckedJob) -> JobWeights:
    """Find or download the base weights, check them, and protect them from eviction until the attempt ends."""
    session.progress.start_phase("weights")
    paths = await provide_weights(session.settings, weights_task(session, job), session.context.stop)
    session.cleanup.enter_context(in_use(session.settings, paths.values()))
    session.progress.warn(*check_weights(job.model, job.process.model, paths))
    weights_fingerprint = await asyncio.to_thread(fingerprint.of_weights, job.model, job.process.model, paths)
    return JobWeights(paths=paths, fingerprint=weights_fingerprint)


async def claim_and_restore(session: Session, job: PreparedJob) -> int:
    """Claim the job's name, and download what earlier attempts have stored. Return the step to resume from."""
    lease = session.lease
    session.progress.start_phase("restoring")
    previews = previews_of(job.model, job.process)
    redactor = session.context.redactor
    lease.attempt.prompts = [redactor.text(preview.prompt)[: records.MAX_PROMPT_LENGTH] for preview in previews]
    lease.attempt.settings = settings_to_store(
        job.model,
        job.process,
        has_pairs=any(dataset.has_pairs for dataset in job.datasets),
        has_own_prompts=has_own_prompts(job.params),
        uses_builtin_trainer=session.backend.is_builtin,
    )
    session.folder_guard.require_available()
    await lease.claim()
    scratch.take_back(session.scratch_folder)
    await session.folder_guard.take(lease.attempt.fingerprint)
    await lease.store.tidy()
    await session.restorer.delete_other_jobs_files()
    resume_step = await session.backend.restore(session.restorer, session.progress.add)
    if lease.guarded:
        session.uploader.continue_from(await session.restorer.restore_previews(resume_step))
        if resume_step > 0:
            _queue_unsent_previews(session, resume_step)
    return resume_step


def _queue_unsent_previews(session: Session, resume_step: int) -> None:
    """Queue the previews that an earlier attempt generated on this worker and never uploaded."""
    prompts = session.lease.attempt.prompts
    unwanted = set(session.folder_guard.unproven_previews)
    for attempt in (*session.lease.all_other_attempts, session.lease.attempt):
        unwanted.update(attempt.disowned_previews)
    for step, index, path in session.outputs.samples():
        if session.outputs.key(path) in unwanted:
            continue
        is_stored = (step, index) in session.uploader.stored_previews
        if step <= resume_step and index < len(prompts) and not is_stored:
            session.uploader.add(events.Sample(path=str(path), step=step, prompt=prompts[index]))


async def store_captions(session: Session, dataset: JobDataset, resume_step: int) -> None:
    """Store the automatic captions before any checkpoint, since a later captioner might word them differently."""
    files = await save_caption_files(session, dataset)
    if dataset.has_new_captions:
        fetched = dataset.fetched
        by_key = {
            captions.stored_key(item, fetched.wordings[item], fetched.digests): text
            for item, text in dataset.automatic_captions.items()
        }
        await session.lease.put({records.CAPTIONS_KEY: records.StoredCaptions(captions=by_key).dump()})
    if files and (dataset.has_new_captions or resume_step == 0):
        try:
            await session.lease.put({session.outputs.key(path): path for path in files})
        except JobError as error:  # the Hub takes at most 10,000 files in a folder
            session.progress.warn(f"Some automatic captions could not be uploaded to the store. {error}")


async def prepare_launch(
    session: Session, job: PreparedJob, device: str, weights: JobWeights, precompile: Precompile | None
) -> Launch:
    """Make the final plan, which knows the weights, the checkpoint and the time left, and write the job file."""
    settings = session.settings
    exact_seconds_left = session.deadline.seconds_left()
    seconds_left = round(exact_seconds_left) if math.isfinite(exact_seconds_left) else None
    process = job.process.model_copy(update={"seconds_left": seconds_left})
    workload = workload_of(job.model, process, job.datasets, weights.paths, session.outputs.checkpoints())
    machine = without_precompile(this_machine(device), precompile.folder if precompile else None)

    plan = await session.backend.plan(workload, machine)
    if precompile and not (plan.plan_result and precompile.serves(settings, plan.plan_result)):
        precompile.stop()
        precompile = None
    session.cleanup.enter_context(in_use(settings, plan.extra_weights.values()))
    session.progress.plan = dict(plan.values)

    launch = Launch(
        job=job,
        device=device,
        weights={**weights.paths, **plan.extra_weights},
        plan=plan,
        fingerprint=session.lease.attempt.fingerprint,
        seconds_left=seconds_left,
        precompile=precompile,
        scratch_folder=session.scratch_folder,
    )
    warnings = await asyncio.to_thread(session.backend.write_job_file, launch)
    session.progress.warn(*job.warnings, *warnings)
    return launch
