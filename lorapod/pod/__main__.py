"""`python -m lorapod.pod`: a pod's command. RunPod restarts and bills a pod whose command exits, so it never does."""

import asyncio
import logging
import os
import time

from lorapod import log as logs
from lorapod.errors import JobError
from lorapod.pod.order import VARIABLE, Order
from lorapod.pod.removal import remove_this_pod
from lorapod.pod.shift import READING_SECONDS, Shift

log = logging.getLogger("lorapod")


def main() -> None:
    logs.configure()
    holds_results = False
    try:
        order = Order.model_validate_json(os.environ[VARIABLE])
        holds_results = not asyncio.run(Shift(order).work()) and order.keeps_disk
    except BaseException as error:
        log.error("The pod has failed: %s", error, exc_info=not isinstance(error, JobError))
        time.sleep(READING_SECONDS)
    remove_this_pod(keep_disk=holds_results)


if __name__ == "__main__":
    main()
