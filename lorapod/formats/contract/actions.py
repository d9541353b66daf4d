"""The table of each action's types, and the worker's check of its replies against them."""

import functools
import logging
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from lorapod.config.generate_request import GenerateRequest
from lorapod.config.request import Request
from lorapod.core.results import Result
from lorapod.core.validation import field_path
from lorapod.formats.contract import generate, train, upkeep
from lorapod.formats.contract.parts import Failure

log = logging.getLogger(__name__)
ReplyPart = Literal["progress", "result", "failure"]


@dataclass(frozen=True)
class ActionTypes:
    result: Any
    progress: Any = None  # None if the action reports none
    requests: tuple[type[BaseModel], ...] = (Request,)
    needs: tuple[str, ...] = ()  # params that only this action requires
    failure: Any = Failure


CONTRACT = {
    "train": ActionTypes(train.TrainResult, train.TrainProgressUpdate),
    "generate": ActionTypes(generate.GenerateResult, generate.GenerateProgressUpdate, requests=(GenerateRequest,)),
    "caption": ActionTypes(train.CaptionResult, train.CaptionProgressUpdate),
    "inspect": ActionTypes(train.InspectResult),
    "plan": ActionTypes(train.TrainPlanResult | generate.GeneratePlanResult, requests=(Request, GenerateRequest)),
    "list_models": ActionTypes(upkeep.ListModelsResult),
    "status": ActionTypes(upkeep.StatusResult),
    "check_cache": ActionTypes(upkeep.CheckCacheResult),
    "prefetch": ActionTypes(upkeep.PrefetchResult),
    "cleanup": ActionTypes(upkeep.CleanupResult),
    "delete": ActionTypes(upkeep.DeleteResult, needs=("name",)),
}
DEFAULT_ACTION = Request.model_fields["action"].default


def action_of(request: Any) -> str:
    """Return the action of a request's `input`. One that names none that exists counts as the default action's."""
    action = request.get("action") if isinstance(request, dict) else None
    return action if isinstance(action, str) and action in CONTRACT else DEFAULT_ACTION


def check_reply(request: Any, part: ReplyPart, reply: Result) -> None:
    """Log where a reply differs from its type. This does not raise, because the caller has paid for the reply."""
    try:
        _adapter(getattr(CONTRACT[action_of(request)], part)).validate_python(reply)
    except ValidationError as error:
        places = ", ".join(f"{field_path(problem['loc'])} ({problem['type']})" for problem in error.errors()[:5])
        log.warning("The %s does not match `lorapod schema` at %s. This is a bug in lorapod.", part, places)


@functools.cache
def _adapter(reply_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(reply_type)
