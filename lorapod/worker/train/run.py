"""The job function: check the request, set up, train, and publish the result."""

import contextlib
from typing import Any

from lorapod.config.request import Request
from lorapod.core.cancellation import StoppedError, uninterrupted, until
from lorapod.core.errors import as_job_error
from lorapod.formats.records import StoredResult
from lorapod.preflight.validate import check_request, job_name
from lorapod.worker.context import Context
from lorapod.worker.train import publish
from lorapod.worker.train.notifications import Notifications
from lorapod.worker.train.prepare import set_up
from lorapod.worker.train.result import replayed_result, train_result
from lorapod.worker.train.session import Attempt, attempt_at
from lorapod.worker.train.supervise import run_training


async def train(request: Request, context: Context) -> dict[str, Any]:
    """A cancel is a stop like any other, with a last save and its upload; only no result follows."""
    return await uninterrupted(_train_and_notify(request, context), on_cancel=context.stop.set)


async def _train_and_notify(request: Request, context: Context) -> dict[str, Any]:
    model = request.known_model()
    name = job_name(model, request.params, context.job_id)
    notices = Notifications(name, model.key, context)
    try:
        job = check_request(context.settings, model, request.params, name, context.redactor)
        async with attempt_at(job, context) as attempt:
            notices.follow(attempt)
            result = await publish.publish(attempt, await _work(attempt))
        await notices.tell_result(result)
        return result
    except Exception as error:
        failure = as_job_error(error)
        failure.job_name = name
        await notices.tell_failure(failure)
        if failure is error:
            raise
        raise failure from error


async def _work(attempt: Attempt) -> dict[str, Any]:
    try:
        with contextlib.suppress(StoppedError):
            launch = await until(attempt.deadline.stop.is_set, set_up(attempt))
            if isinstance(launch, StoredResult):
                return replayed_result(attempt, launch)
            await run_training(attempt, launch)
        return train_result(attempt)
    except Exception as error:
        await publish.publish_failure(attempt, as_job_error(error))
        if attempt.ledger.superseded:
            raise attempt.ledger.taken_over() from None
        raise
