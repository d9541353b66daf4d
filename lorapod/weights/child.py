"""The download as a process of its own, which a cancel can kill and whose memory goes with it."""

import logging
import os
import sys
from pathlib import Path

from pydantic import BaseModel

from lorapod import events, log
from lorapod.errors import JobError, as_job_error
from lorapod.jobfile.schema import BaseWeights
from lorapod.models import MODELS
from lorapod.settings import Settings
from lorapod.weights.parts import Part, find_all, parts_of


class Order(BaseModel):
    model: str
    base: BaseWeights
    extra: list[str] = []

    def parts(self, settings: Settings) -> list[Part]:
        return parts_of(settings, MODELS[self.model], self.base, self.extra)


def tune_hub() -> None:
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def local_paths(parts: list[Part]) -> dict[str, Path] | None:
    """Every part's path, if all of them are on this machine."""
    paths = {name: path for name, path in find_all(parts).items() if path}
    return paths if len(paths) == len(parts) else None


def main(order: str) -> int:
    tune_hub()
    log.configure()
    emit = events.emitter()
    try:
        from lorapod.weights.download import download_missing

        settings = Settings.from_env()
        paths = download_missing(settings, Order.model_validate_json(order).parts(settings))
    except Exception as error:
        if not isinstance(error, JobError):
            logging.getLogger("lorapod").exception("The download failed")
        failure = as_job_error(error, "weights")
        emit(events.Failed(code=failure.code, message=str(failure)))
        return 1
    emit(events.WeightsFound(paths={name: str(path) for name, path in paths.items()}))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
