"""`python -m lorapod.pod`: a pod's command. RunPod restarts and bills a pod whose command exits, so it never does."""

import asyncio
import logging
import os
import time

from lorapod.core import log as logs
from lorapod.core.errors import JobError
from lorapod.formats.pod_order import VARIABLE, PodOrder
from lorapod.pod.terminate import remove_this_pod
from lorapod.pod.watchdog import READING_SECONDS, PodWatchdog

log = logging.getLogger("lorapod")


def main() -> None:
    logs.configure()
    holds_results = False
    try:
        order = PodOrder.model_validate_json(os.environ[VARIABLE])
        holds_results = not asyncio.run(PodWatchdog(order).work()) and order.keeps_disk
    except BaseException as error:
        log.error("The pod has failed: %s", error, exc_info=not isinstance(error, JobError))
        time.sleep(READING_SECONDS)
    remove_this_pod(keep_disk=holds_results)


if __name__ == "__main__":
    main()
