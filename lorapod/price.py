"""What this worker costs an hour. There is no built-in table: prices move, and a cap must not rest on an old one."""

import http.client
import json
import math
import os
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

import lorapod
from lorapod import gpu
from lorapod.settings import Settings
from lorapod.stores.base import may_pass, retry_after

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Price:
    usd_per_hour: float
    source: Literal["LORAPOD_USD_PER_HOUR", "runpod_catalog", "runpod_pod"]


class NoPriceError(Exception):
    """Its text says why."""


def find_price(settings: Settings, tries: int) -> Price:
    if settings.usd_per_hour is not None:
        return Price(settings.usd_per_hour, "LORAPOD_USD_PER_HOUR")
    pod = os.environ.get("RUNPOD_POD_ID")
    if not (settings.serverless or pod):
        raise NoPriceError("it is not on RunPod")
    if not (key := os.environ.get("RUNPOD_API_KEY")):
        raise NoPriceError("it has no RUNPOD_API_KEY to ask RunPod with")
    try:
        if pod and not settings.serverless:
            return Price(
                _amount(_get(f"{settings.runpod_api_url}/pods/{quote(pod)}", key, tries)["cost"]), "runpod_pod"
            )
        if not (card := gpu.working_gpu()):
            raise NoPriceError("it has no GPU to look up")
        # RunPod's ids are the driver's names for the cards.
        each = _get(f"{settings.runpod_api_url}/catalog/gpus/{quote(card.name)}", key, tries)["price"]["serverless"]
        return Price(_amount(each) * _amount(os.environ.get("RUNPOD_GPU_COUNT") or 1), "runpod_catalog")
    except (KeyError, TypeError, ValueError):
        raise NoPriceError("RunPod's answer holds none") from None


def _amount(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(value)
    return float(value)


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
