"""What this worker costs an hour. It is never taken from a table: prices move, and a cap rests on this."""

import contextlib
import functools
import http.client
import json
import math
import operator
import os
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

import lorapod
from lorapod.core.retries import may_pass, retry_after
from lorapod.core.settings import Settings
from lorapod.hardware import nvml

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Price:
    usd_per_hour: float
    source: Literal["LORAPOD_USD_PER_HOUR", "runpod_catalog", "runpod_pod", "request"]


class NoPriceError(Exception):
    """Its text says why."""


def find_price(settings: Settings, tries: int, told: float | None = None) -> Price:
    """What the request has `told` counts only if the worker cannot find out."""
    try:
        return _own_price(settings, tries)
    except NoPriceError:
        if told is None:
            raise
        return Price(told, "request")


def _own_price(settings: Settings, tries: int) -> Price:
    if settings.usd_per_hour is not None:
        return Price(settings.usd_per_hour, "LORAPOD_USD_PER_HOUR")
    pod = os.environ.get("RUNPOD_POD_ID")
    if not (settings.serverless or pod):
        raise NoPriceError("it is not on RunPod")
    if pod and not settings.serverless:
        return Price(_amount_at(settings, f"pods/{quote(pod)}", ["cost"], tries), "runpod_pod")
    if not (card := nvml.working_gpu()):
        raise NoPriceError("it has no GPU to look up")
    return catalog_price(settings, card.name, os.environ.get("RUNPOD_GPU_COUNT") or 1, tries)


def catalog_price(settings: Settings, card: str, count: int | str, tries: int) -> Price:
    """RunPod's ids are the driver's names for the cards."""
    each = _amount_at(settings, f"catalog/gpus/{quote(card)}", ["price", "serverless"], tries)
    return Price(each * _amount(count), "runpod_catalog")


def _amount_at(settings: Settings, path: str, fields: list[str], tries: int) -> float:
    if not (key := os.environ.get("RUNPOD_API_KEY")):
        raise NoPriceError("it has no RUNPOD_API_KEY to ask RunPod with")
    try:
        return _amount(
            functools.reduce(operator.getitem, fields, _get(f"{settings.runpod_api_url}/{path}", key, tries))
        )
    except (KeyError, TypeError, ValueError):
        raise NoPriceError("RunPod's answer holds none") from None


def _amount(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise NoPriceError("RunPod's answer holds none")


def _get(url: str, key: str, tries: int) -> Any:
    request = urllib.request.Request(url, headers={"User-Agent": f"lorapod/{lorapod.__version__}"})
    request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
    while True:
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            cause = f"RunPod answered HTTP {error.code}"
            pause = max(0.5, retry_after(dict(error.headers))) if may_pass(error.code) else math.inf
        except (OSError, http.client.HTTPException) as error:
            cause, pause = f"RunPod did not answer ({type(error).__name__})", 0.5
        if (tries := tries - 1) == 0 or pause > _TIMEOUT_SECONDS:
            raise NoPriceError(cause)
        time.sleep(pause)
