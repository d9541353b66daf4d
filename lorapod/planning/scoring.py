"""How long the image encoder takes to score a job's previews. It runs on the CPU."""

from lorapod.config.samples import previews_of
from lorapod.config.scoring import drift_indexes, likeness_indexes
from lorapod.formats.scores import MAX_REFERENCES
from lorapod.hardware.machine import Machine
from lorapod.planning.workload import Workload

# These two are from `python -m benchmarks.likeness cost`, on one core.
_LOADING_SECONDS = 0.1
_PICTURE_SECONDS = 0.2
_MAX_SPEEDUP = 4  # assumed: one small picture cannot keep more cores busy


def scoring_seconds(workload: Workload, machine: Machine) -> float:
    """Estimate the encoder's time in a job whose scoring is on."""
    previews = previews_of(workload.model, workload.process)
    of_subject = len(likeness_indexes(previews))
    of_others = len(drift_indexes(previews))
    if not of_subject:
        return 0
    pictures = MAX_REFERENCES + of_others + workload.preview_rounds * (of_subject + of_others)
    return _LOADING_SECONDS + pictures * _PICTURE_SECONDS / min(machine.cores, _MAX_SPEEDUP)
