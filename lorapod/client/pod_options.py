"""The schema of a request's `runpod:` block, and the messages for mistakes in it."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lorapod.config.request import advice_for_misplaced
from lorapod.core import validation
from lorapod.core.advice import key_or_label
from lorapod.core.errors import JobError
from lorapod.core.suggestions import did_you_mean

AUTO = "auto"  # as the GPU: the best ones in stock for the job
_DEFAULT_LIMIT_HOURS = 24
_NO_LIMIT = -1
_DURATION = re.compile(r"(?P<number>\d+(?:\.\d*)?|\.\d+) ?(?P<unit>s|m|min|h|d)")
_HOURS_PER_UNIT = {"s": 1 / 3600, "m": 1 / 60, "min": 1 / 60, "h": 1, "d": 24}
_MAX_KEY_LENGTH = 100  # Longer keys are cut off before they are matched.

_NO_SPOT_PODS = (
    "RunPod no longer offers spot pods or bids. Remove this option. To get the best GPU for the money, set gpu to "
    "auto (--pod auto), and limit the price with max_price_per_gpu_hour"
)
# Patterns of the keys that RunPod's API has dropped, each with what to do instead.
_RETIRED_KEYS = {
    r"spot|interruptible|bid": _NO_SPOT_PODS,
    r"min.*(ram|mem)": "Use min_ram_per_gpu_gb instead, which is the least RAM for each GPU",
    r"min.*cpu": "Use min_vcpus_per_gpu instead, which is the fewest vCPUs for each GPU",
    r"min.*(bandwidth|download|upload|mbps)": (
        "RunPod's API cannot choose a host by its bandwidth. Remove this option. To spend less time on downloads, "
        "set cloud to secure, or keep the weights on a network_volume"
    ),
}
_SUGGESTED_KEYS = {
    "gpu_type": "gpu",
    "gpu_types": "gpu",
    "docker_args": "start_command",
    "args": "start_command",
    "disk": "container_disk_gb",
    "environment": "env",
    "count": "gpu_count",
    "timeout": "terminate_after",
}


def _parse_duration(value: Any) -> Any:
    """Convert a time such as "90m" to hours. Any other value is left for the validation of numbers."""
    if not isinstance(value, str):
        return value
    match = _DURATION.fullmatch(value.strip())
    if not match:
        return value
    return float(match["number"]) * _HOURS_PER_UNIT[match["unit"]]


def _check_time_limit(hours: float) -> float:
    if hours <= 0 and hours != _NO_LIMIT:
        raise ValueError("must be a number of hours above 0, a time such as 90m, or -1 for no limit")
    return hours


def _split_names(value: Any) -> Any:
    """Convert "H100, A100" to a list. A number such as 4090 is a name too."""
    if isinstance(value, str | int):
        names = [name.strip() for name in str(value).split(",")]
        return [name for name in names if name] or names  # A spare comma is harmless, but commas alone are refused.
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


_Hours = Annotated[
    validation.Number, Field(le=10**6), AfterValidator(_check_time_limit), BeforeValidator(_parse_duration)
]
_RunPodId = Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
_VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class RunPodOptions(validation.NullIsUnset, BaseModel):
    """The options for renting a pod. docs/pods.md describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    gpu: Annotated[list[validation.PathText], BeforeValidator(_split_names)] = []  # in order of preference
    gpu_count: Annotated[validation.Count, Field(le=8)] = 1
    cloud: Annotated[Literal["secure", "community"], BeforeValidator(_lower_case)] = "secure"
    max_price_per_gpu_hour: validation.Positive | None = None
    min_ram_per_gpu_gb: validation.Count | None = None
    min_vcpus_per_gpu: validation.Count | None = None
    image: validation.PathText | None = None
    template: _RunPodId | None = None
    registry: _RunPodId | None = None
    container_disk_gb: validation.Count | None = None
    volume_gb: Annotated[validation.Count, Field(ge=10)] | None = None
    network_volume: _RunPodId | None = None
    data_centers: Annotated[list[_RunPodId], BeforeValidator(_split_names)] = []
    env: dict[_VariableName, validation.Text] = Field(default={}, repr=False)
    start_command: validation.Text | None = None
    start_timeout_minutes: validation.Positive = 20
    idle_minutes: validation.Positive = 30
    stop_after: _Hours | None = None
    terminate_after: _Hours | None = None

    @property
    def has_named_gpus(self) -> bool:
        """Whether the user has chosen the GPUs, and has not left the choice to lorapod."""
        return [name.lower() for name in self.gpu] not in ([], [AUTO])

    @property
    def uses_stock_image(self) -> bool:
        """Whether the pod installs lorapod when it starts. It needs the image as an offer has resolved it."""
        return not (self.image or self.template)

    @property
    def limit_seconds(self) -> float | None:
        """The job's time limit, which is the shorter of `stop_after` and `terminate_after`. None means no limit."""
        limits = [hours for hours in (self.stop_after, self.terminate_after) if hours is not None]
        if not limits:
            return _DEFAULT_LIMIT_HOURS * 3600
        return min((hours * 3600 for hours in limits if hours != _NO_LIMIT), default=None)


def parse_options(block: Any) -> RunPodOptions:
    """Validate a `runpod:` block, which may be None. Raise a `JobError` that names each mistake."""
    if block is None:
        block = {}
    if isinstance(block, dict):
        # A retired key that asks for nothing, such as `spot: false`, is no mistake.
        block = {key: value for key, value in block.items() if value or not _advice_for_retired(str(key))}
    try:
        options = RunPodOptions.model_validate(block)
    except ValidationError as error:
        raise validation.explain_validation_error(error, _explain_problem) from None
    if options.volume_gb and options.network_volume:
        raise JobError(
            "invalid_request",
            "runpod.volume_gb and runpod.network_volume are both set, but a pod takes only one volume. Remove one "
            "of them.",
        )
    if options.network_volume and options.cloud != "secure":
        raise JobError(
            "invalid_request", "runpod.network_volume works only in RunPod's secure cloud. Set runpod.cloud to secure."
        )
    return options


def _advice_for_retired(key: str) -> str | None:
    for pattern, advice in _RETIRED_KEYS.items():
        if re.search(pattern, key[:_MAX_KEY_LENGTH].lower()):
            return advice
    return None


def _explain_problem(problem: Any) -> str:
    """Turn one of pydantic's validation errors into a sentence for the user."""
    location = problem["loc"]
    field = key_or_label(validation.field_path(["runpod", *location]))
    key = str(location[0])[:_MAX_KEY_LENGTH] if location else ""
    if key == "env":  # The value may be a secret, so it is not shown.
        return (
            f'{field} needs a valid variable name and a text value. Put numbers, true and false in quotes, as in "1".'
        )
    if key == "cloud" and _advice_for_retired(str(problem["input"])):
        return f"{field}: {_NO_SPOT_PODS}."
    if problem["type"] != "extra_forbidden":
        return validation.describe_problem(field, problem)
    advice = _advice_for_retired(key)
    if advice:
        return f"{field}: {advice}."
    if key in _SUGGESTED_KEYS:
        return f"{field} is not an option. Did you mean {_SUGGESTED_KEYS[key]}?"
    advice = (
        advice_for_misplaced(key)
        or did_you_mean(key, RunPodOptions.model_fields)
        or "The options are listed in docs/pods.md."
    )
    return f"{field} is not an option. {advice}"
