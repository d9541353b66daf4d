"""The job function: check the request, set up, train, and publish the result."""

import contextlib
from typing import Any

from lorapod.context import Context
from lorapod.errors import as_job_error
from lorapod.job import closing
from lorapod.job.attempt import Attempt, attempt_at
from lorapod.job.notices import Notices
from lorapod.job.prepare import check_request, job_name
from lorapod.job.result import replayed_result, train_result
from lorapod.job.running import run_training
from lorapod.job.setup import set_up
from lorapod.keeping.records import Result
from lorapod.process.waiting import StoppedError, uninterrupted, until
from lorapod.request import Request


async def train(request: Request, context: Context) -> dict[str, Any]:
    """A cancel is a stop like any other, with a last save and its upload; only no result follows."""
    return await uninterrupted(_train_and_notify(request, context), on_cancel=context.stop.set)


async def _train_and_notify(request: Request, context: Context) -> dict[str, Any]:
    model = request.known_model()
    name = job_name(model, request.params, context.job_id)
    notices = Notices(name, model.key, context)
    try:
        job = check_request(context.settings, model, request.params, name, context.redactor)
        async with attempt_at(job, context) as attempt:
            notices.follow(attempt)
            result = await closing.publish(attempt, await _work(attempt))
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
            if isinstance(launch, Result):
                return replayed_result(attempt, launch)
            await run_training(attempt, launch)
        return train_result(attempt)
    except Exception as error:
        await closing.publish_failure(attempt, as_job_error(error))
        if attempt.ledger.superseded:
            raise attempt.ledger.taken_over() from None
        raise
