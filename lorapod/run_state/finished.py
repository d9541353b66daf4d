"""Whether a request would train a finished job any further."""

from lorapod.config.schema import ProcessConfig
from lorapod.formats.records import StoredResult


def asks_for_no_more(process: ProcessConfig, result: StoredResult) -> bool:
    """Tell whether the stored result is a finished job's, and has all the training that `process` asks for."""
    return result.finished and (result.steps_done >= process.train.steps or _would_stop_early_again(process, result))


def _would_stop_early_again(process: ProcessConfig, finished: StoredResult) -> bool:
    """Tell whether the job stopped early, and this request has too little patience to get past that stop.

    A job also waits until it memorises, so it often stops long after its own patience has run out.
    """
    if finished.stop_reason != "early_stop" or not process.validation or not finished.validation:
        return False
    return 0 < process.validation.patience <= finished.validation.used_patience
