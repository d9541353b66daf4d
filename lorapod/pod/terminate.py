"""A pod ending its own bill."""

import logging
import os
import time
from typing import NoReturn

from lorapod.core.settings import runpod_api_url
from lorapod.runpod_api.http import Api
from lorapod.runpod_api.rest import Rest

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 60
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 60


def remove_this_pod(*, keep_disk: bool) -> NoReturn:
    """Tries until it is killed. It is not known whether the key that RunPod gives a pod may delete it, so there
    is the user's own key before it, and a stop, which ends the GPU's bill, after it."""
    pod = os.environ.get("RUNPOD_POD_ID", "")
    keys = [key for name in ("LORAPOD_POD_API_KEY", "RUNPOD_API_KEY") if (key := os.environ.get(name))]
    ways = [Rest.stop_pod] if keep_disk else [Rest.delete_pod, Rest.stop_pod]
    log.info("Stopping this pod, whose volume has files that the store lacks" if keep_disk else "Removing this pod")
    pause = _FIRST_PAUSE
    while True:
        for way in ways:
            for key in keys:
                try:
                    way(Rest(Api(runpod_api_url(), key, _PATIENCE_SECONDS)), pod)
                except Exception as error:
                    log.warning("%s", error)
            time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
