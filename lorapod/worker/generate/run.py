"""The `generate` action from start to end. `_run_stages` lists the stages of a request in their order."""

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Iterator

from lorapod.config.generate_params import GenerateParams
from lorapod.config.generate_request import GenerateRequest
from lorapod.core.cancellation import StoppedError, run_uninterrupted
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.results import Result, error_result
from lorapod.core.settings import LOCAL_JOB_ID
from lorapod.core.units import format_count
from lorapod.formats.generated_folder import GeneratedFolder
from lorapod.preflight.generation.check import CheckedGeneration, check_generation
from lorapod.preflight.generation.pictures import order_pictures
from lorapod.preflight.generation.quote import describe_plan, generation_device
from lorapod.run_state.trained_job import find_job
from lorapod.runpod_api.price import NoPriceError, Price
from lorapod.worker.context import Context
from lorapod.worker.generate import model
from lorapod.worker.generate.delivery import Delivery
from lorapod.worker.generate.inputs import fetch_inputs
from lorapod.worker.generate.place import Place, choose_place, require_lasting
from lorapod.worker.generate.progress import GenerateProgress
from lorapod.worker.generate.session import GenerateSession
from lorapod.worker.train.budget import cap_without_price
from lorapod.worker.train.result import MAX_WARNINGS


async def generate(request: GenerateRequest, context: Context) -> Result:
    """Generate pictures. A cancel stops it like a deadline does and stores what there is, but gets no result."""
    return await run_uninterrupted(_generate(request, context), on_cancel=context.stop.set)


async def check_with_jobs(request: GenerateRequest, place: Place, context: Context) -> CheckedGeneration:
    """Find the jobs that the request names, and check it. Nothing is written."""
    store = await context.warm.open_store(context.settings, place.location)
    jobs = {}
    for name in request.params.job_names:
        jobs[name] = await find_job(store.client(name, context.redactor, own_disk=not place.has_store), name)
    return check_generation(context.settings, request, jobs, context.redactor, context.job_id)


async def _generate(request: GenerateRequest, context: Context) -> Result:
    params = request.params
    deadline = context.deadline
    place = choose_place(params, context)
    require_lasting(place, params, context)
    max_seconds = params.max_seconds or context.settings.max_seconds
    if max_seconds:
        deadline.limit(max_seconds, "deadline")
    job_id = uuid.uuid4().hex if context.job_id == LOCAL_JOB_ID else context.job_id  # all local runs have that id
    folder = GeneratedFolder.of(params.name, context.request_digest, job_id)
    identity = {"id": folder.id, "job_name": params.name, "model": request.named_model}

    with contextlib.ExitStack() as cleanup:
        session = GenerateSession(
            context=dataclasses.replace(context, stop=deadline.stop, job_id=job_id),
            place=place,
            folder=folder,
            kept_store=await context.warm.open_store(context.settings, place.location),
            progress=GenerateProgress(identity, context.on_progress, deadline.started),
            cleanup=cleanup,
        )
        delivery = Delivery(session)
        watching = asyncio.create_task(deadline.watch(context.stop, lambda: False, delivery.seconds_to_finish))
        cleanup.callback(watching.cancel)
        cleanup.callback(session.kept_store.trim_cache)
        failures: list[Exception] = []
        with _collecting(failures):
            async with deadline.cancel_on_stop():
                await _run_stages(session, request, delivery)
        with _collecting(failures):
            await delivery.finish()
        error = await _store_failure(delivery, failures[0]) if failures else None
        if error is None:
            await delivery.store_result({"status": "success"} | _result(session, delivery))
        if params.name in params.job_names:
            await delivery.discard_if_job_is_deleted()
        if error:
            raise error
        return _result(session, delivery)


async def _run_stages(session: GenerateSession, request: GenerateRequest, delivery: Delivery) -> None:
    context = session.context
    progress = session.progress

    # Refuse what cannot work, with the cheapest checks first. Nothing here downloads weights.
    progress.start_phase("store")
    checked = await check_with_jobs(request, session.place, context)
    progress.identity["model"] = checked.model.key
    progress.distilled = checked.distilled is not None
    device, warnings = generation_device(checked)
    progress.warn(*checked.warnings, *warnings)
    await _apply_cost_cap(session, request.params)
    folder = await delivery.open(allow_public=bool(request.params.allow_public_store))
    progress.start_phase("inputs")
    files = await fetch_inputs(session, checked)
    ordered = order_pictures(checked, files, folder)
    progress.images_total = len(ordered)

    pictures = [each.picture for each in ordered]
    weights = await model.provide_base(session, checked, files, pictures, device)
    delivery.start(ordered)
    await model.generate_pictures(session, checked, weights, pictures, device, delivery.add)


@contextlib.contextmanager
def _collecting(failures: list[Exception]) -> Iterator[None]:
    """Put off the block's failure, so that the pictures so far are stored first. A stop is no failure."""
    try:
        yield
    except StoppedError:
        pass
    except Exception as error:
        failures.append(error)


async def _apply_cost_cap(session: GenerateSession, params: GenerateParams) -> None:
    """Find this worker's price, and turn the cap into a time limit. Raise if there is a cap but no price."""
    cap = params.max_cost_usd
    given = Price(params.usd_per_hour, "request") if params.usd_per_hour else None
    try:
        price = await session.context.warm.own_price(session.settings, is_needed=bool(cap and not given))
    except NoPriceError as error:
        if given is None:
            if cap:
                raise cap_without_price(error) from None
            return
        price = given
    session.progress.price = price
    if cap and price.usd_per_hour:
        session.context.deadline.limit(cap / price.usd_per_hour * 3600, "cost_cap")


async def _store_failure(delivery: Delivery, cause: Exception) -> JobError:
    """Store the failure with the pictures that came before it, and return the error for the caller."""
    error = as_job_error(cause)
    images = delivery.images()
    if images:
        error = error.followed_by(
            f"{format_count(len(images), 'picture')} so far can be found in {delivery.address()}."
        )
    if not isinstance(cause, JobError):
        error.__cause__ = cause  # so that its traceback is logged
    await delivery.store_result(error_result(error) | {"images": images})
    return error


def _result(session: GenerateSession, delivery: Delivery) -> Result:
    progress = session.progress
    images = delivery.images()
    finished = len(images) == progress.images_total
    return progress.identity | {
        "distilled": progress.distilled,
        "store": str(session.place.location) if session.place.has_store else None,
        "folder": delivery.address(),
        "images": images,
        "images_total": progress.images_total,
        "sheet": delivery.sheet(),
        "finished": finished,
        "stop_reason": "completed" if finished else session.context.deadline.reason,
        "was_loaded": progress.was_loaded,
        "plan": progress.plan and describe_plan(progress.plan),
        "timings": progress.timings(),
        "cost": progress.cost(),
        "warnings": progress.warnings[:MAX_WARNINGS],
    }
