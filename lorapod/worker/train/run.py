"""The `train` action from start to end. `_run_stages` lists the stages of a job in their order."""

from lorapod.config.from_lora import has_open_network
from lorapod.config.request import Request
from lorapod.core.cancellation import StoppedError, run_uninterrupted
from lorapod.core.errors import as_job_error
from lorapod.core.results import Result
from lorapod.preflight.validate import CheckedJob, check_request, job_name
from lorapod.run_state import fingerprint
from lorapod.worker.context import Context
from lorapod.worker.train import budget, captions, install, prepare, publish, replay, score_model, supervise
from lorapod.worker.train.dataset import JobDataset, has_remote_sources, read_dataset, with_new_captions
from lorapod.worker.train.distilled import add_distilled
from lorapod.worker.train.notifications import Notifications
from lorapod.worker.train.placement import place_job
from lorapod.worker.train.result import JobOutcome, replayed_outcome, trained_outcome
from lorapod.worker.train.retry_limit import RetryLimit
from lorapod.worker.train.session import Session, open_session


async def train(request: Request, context: Context) -> Result:
    """Run a training job. A cancel stops it like a deadline does, with a last save and upload, but gets no result."""
    return await run_uninterrupted(_train_and_notify(request, context), on_cancel=context.stop.set)


async def _train_and_notify(request: Request, context: Context) -> Result:
    """Check the request, run its stages, and publish the result or the failure."""
    model = request.known_model()
    name = job_name(model, request.params, context.job_id)
    notifications = Notifications(name, model.key, context, request.params.use_discord)
    try:
        checked = check_request(context.settings, model, request.params, name, context.redactor)
        checked = place_job(checked, context)
        async with (
            open_session(checked, context) as session,
            notifications.following(session.lease, session.progress.warn),
        ):
            async with publish.publishing_failure(session, checked):
                outcome = await _run_stages(session, checked)
            result = await publish.publish_result(session, checked, outcome)
        await notifications.tell_result(result)
        return result
    except Exception as error:
        failure = as_job_error(error)
        failure.job_name = name
        await notifications.tell_failure(failure)
        if failure is error:
            raise
        raise failure from error


async def _run_stages(session: Session, checked: CheckedJob) -> JobOutcome:
    """Take a job from its checked request to its last upload.

    Each stage that learns more about the job is followed by a comparison with the job that owns the name in the store,
    so that a conflict shows as early as it can.
    """
    lease = session.lease
    backend = session.backend
    dataset: JobDataset | None = None  # read once, by the first stage that needs it
    try:
        async with session.deadline.cancel_on_stop():
            backend.warm_up()

            # Look at the store without writing to it. A job that has finished already is only returned again.
            await budget.read_price_and_store(session, checked)
            settings_part = fingerprint.of_settings(
                checked.model, checked.process, uses_builtin_trainer=backend.is_builtin
            )
            if backend.is_builtin and has_open_network(checked.params, checked.process):
                settings_part = fingerprint.without_network(settings_part)  # `read_dataset` adds those values
            lease.require_same_job(settings_part)
            session.folder_guard.require_available()
            replay.require_no_unknown_loras(session)
            finished = replay.find_finished_result(session, checked)
            if finished:
                dataset = await replay.read_dataset_unless_gone(session, checked, finished)
                if await replay.restore_if_same_job(session, checked, dataset, finished):
                    return replayed_outcome(session, checked, dataset, finished)

            # A job that has used up its cost cap ends here. It may check a local dataset, but not pay for a download.
            if budget.has_reached_cap(session, checked):
                if not has_remote_sources(checked):
                    dataset = dataset or await read_dataset(session, checked)
                    lease.require_same_job(dataset.fingerprint)
                    await replay.prove_stored_save(session, dataset)
                budget.stop_at_cap(session)
            await budget.begin_writing(session, checked)
            prepare.start_read_ahead(session, checked)

            # Refuse what cannot work. The dataset is the likeliest fault, so it is first unless it must be downloaded.
            if has_remote_sources(checked):
                prepare.check_device(session, checked)
            dataset = dataset or await read_dataset(session, checked)
            lease.require_same_job(dataset.fingerprint)
            session.folder_guard.require_available()
            device = prepare.check_device(session, dataset.job)
            retry_limit = RetryLimit.for_job(session, checked)
            retry_limit.check()
            precompile_task = await prepare.plan_early(session, dataset.job, device)

            # Fetch the weights and write any automatic captions, while other processes install and compile.
            weights, precompile = await prepare.fetch_weights_and_precompile(session, dataset.job, precompile_task)
            lease.require_same_job(weights.fingerprint)
            if dataset.items_to_caption:
                if precompile:  # the captioner needs the GPU to itself; what is compiled stays in Inductor's cache
                    precompile.stop()
                new_captions = await captions.write_captions(dataset.items_to_caption, device, session)
                precompile = prepare.start_precompile(session, precompile_task)
                dataset = await with_new_captions(session, dataset, new_captions)
                lease.require_same_job(dataset.fingerprint)
            dataset, weights = await add_distilled(session, dataset, weights)
            score_model_download = score_model.start_download(session, dataset.job)

            # Claim the name, restore the work of earlier attempts, and write the trainer's job file.
            resume_step = await prepare.claim_and_restore(session, dataset.job)
            await prepare.store_captions(session, dataset, resume_step)
            if backend.is_builtin:
                await install.wait_for_trainer(session)
            launch = await prepare.prepare_launch(session, dataset.job, device, weights, precompile)

        # From here on, a stop makes the trainer save, and the save is uploaded.
        await supervise.run_training(session, launch, retry_limit)
        score_model.warn_if_too_late(session, score_model_download)
    except StoppedError:
        pass  # a stop is no failure: the result describes whatever the store holds
    return trained_outcome(session, checked, dataset)
