"""A request's `runpod:` block."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lorapod.core import validation
from lorapod.core.errors import JobError

_DEFAULT_HOURS = 24
_NO_SPOT = (
    "RunPod no longer offers spot pods or bids: remove it, and for the cheapest card that fits set gpu to auto "
    "(--pod auto), with max_price_per_gpu_hour as the ceiling"
)
_HOST = "RunPod's API cannot choose a host by its"
_REFUSED = {
    r"spot|interruptible|bid": _NO_SPOT,
    r"min.*(ram|mem)": f"{_HOST} RAM: remove it. The job is fitted to the RAM that it finds, and a larger card or "
    "gpu_count comes with more",
    r"min.*cpu": f"{_HOST} vCPUs: remove it. A larger card or gpu_count comes with more",
    r"min.*(bandwidth|download|upload|mbps)": f"{_HOST} bandwidth: remove it. Use cloud: secure, or a "
    "network_volume that keeps the weights",
}
_SYNONYMS = {
    "gpu_type": "gpu",
    "gpu_types": "gpu",
    "docker_args": "start_command",
    "args": "start_command",
    "disk": "container_disk_gb",
    "environment": "env",
    "count": "gpu_count",
}


def _hours(value: Any) -> Any:
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) ?(s|m|min|h|d)", value.strip()) if isinstance(value, str) else None
    return float(match[1]) * {"s": 1 / 3600, "m": 1 / 60, "h": 1, "d": 24}[match[2][0]] if match else value


def _limit(hours: float) -> float:
    if hours <= 0 and hours != -1:
        raise ValueError("must be a number of hours above 0, a time such as 90m, or -1 for no limit")
    return hours


def _names(value: Any) -> Any:
    return [name.strip() for name in str(value).split(",")] if isinstance(value, str | int) else value


_Hours = Annotated[validation.Number, Field(le=10**6), AfterValidator(_limit), BeforeValidator(_hours)]
_Id = Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class RunPodOptions(validation.NullIsUnset, BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    gpu: Annotated[list[validation.PathText], BeforeValidator(_names)] = []  # in order of preference
    gpu_count: Annotated[validation.Count, Field(le=8)] = 1
    cloud: Annotated[Literal["secure", "community"], _Lower] = "secure"
    max_price_per_gpu_hour: validation.Positive | None = None
    image: validation.PathText | None = None
    template: _Id | None = None
    registry: _Id | None = None
    container_disk_gb: validation.Count | None = None
    volume_gb: Annotated[validation.Count, Field(ge=10)] | None = None
    network_volume: _Id | None = None
    data_centers: Annotated[list[_Id], BeforeValidator(_names)] = []
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], validation.Text] = Field(default={}, repr=False)
    start_command: validation.Text | None = None
    start_timeout_minutes: validation.Positive = 20
    idle_minutes: validation.Positive = 30
    stop_after: _Hours | None = None
    terminate_after: _Hours | None = None

    @property
    def limit_seconds(self) -> float | None:
        given = [hours for hours in (self.stop_after, self.terminate_after) if hours is not None] or [_DEFAULT_HOURS]
        return min((hours * 3600 for hours in given if hours > 0), default=None)


def parse_options(data: Any) -> RunPodOptions:
    if isinstance(data, dict):  # `spot: false` asks for nothing
        data = {key: value for key, value in data.items() if value or not _refusal(str(key))}
    try:
        options = RunPodOptions.model_validate({} if data is None else data)
    except ValidationError as error:
        raise validation.explained(error, _explain) from None
    if options.volume_gb and options.network_volume:
        raise JobError("invalid_request", "runpod.volume_gb and network_volume are both set: a pod takes only one.")
    if options.network_volume and options.cloud != "secure":
        raise JobError("invalid_request", "runpod.network_volume needs RunPod's own data centres: set cloud to secure.")
    return options


def _refusal(key: str) -> str | None:
    return next((why for pattern, why in _REFUSED.items() if re.search(pattern, key[:100].lower())), None)


def _explain(problem: Any) -> str:
    field, key = validation.dotted(["runpod", *problem["loc"]]), str(problem["loc"][0])[:100] if problem["loc"] else ""
    if key == "env":  # its values are not shown
        return f'{field} must be a variable\'s name with text as its value: write numbers and true in quotes, as "1".'
    if key == "cloud" and _refusal(str(problem["input"])):
        return f"{field}: {_NO_SPOT}."
    if problem["type"] != "extra_forbidden":
        return validation.sentence(field, problem)
    if why := _refusal(key):
        return f"{field}: {why}."
    meant = _SYNONYMS.get(key) or validation.nearest(key, RunPodOptions.model_fields)
    return f"{field} is not an option: did you mean {meant}?"
