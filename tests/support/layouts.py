"""Datasets in other trainers' layouts, and the check that a worker reads a packed one as the client did."""

import itertools
from pathlib import Path

from PIL import Image

from lorapod.client.upload.request import build_remote_request
from lorapod.config.request import Params
from lorapod.core.redact import Redactor, map_leaves
from lorapod.core.settings import Settings
from lorapod.data.scan import scan_datasets
from lorapod.models import MODELS
from lorapod.preflight.validate import check_request
from lorapod.run_state import fingerprint
from tests.support.intake import inspect, prepared, unpacked

_COLOURS = itertools.count(1)


def write(*pictures, texts=None, root="data", size=(64, 64)):
    """Write pictures that all differ, and text files by their names."""
    for name in (*pictures, *(texts or {})):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
    for name in pictures:
        colour = next(_COLOURS)
        Image.new("RGB", size, (colour * 37 % 256, colour * 91 % 256, 128)).save(Path(root, name))
    for name, text in (texts or {}).items():
        Path(root, name).write_text(text, encoding="utf-8")


def report(key="flux_dev", **params):
    result = inspect(key, **{"dataset_path": "data"} | params)
    assert result["status"] != "error", result["error"]
    return result["dataset"]


def scanned(key="flux_dev", **params):
    return prepared(MODELS[key], Params(**{"dataset_path": "data"} | params))


def items_of(job):
    """Each item's name, caption, repeats, and whether it is for regularisation."""
    return [
        (item.name, dataset.caption_of(item), item.repeats * dataset.settings.num_repeats, dataset.settings.is_reg)
        for dataset in job.datasets
        for item in dataset.items
    ]


def as_requested(job):
    return check_request(Settings.from_env(), job.model, job.params, "n", Redactor())


def fingerprint_of(job):
    data = fingerprint.of_data(job.process, job.datasets, fingerprint.file_digests(job.datasets), [])
    return fingerprint.of_settings(job.model, as_requested(job).process) | data


def assert_packs_to_the_same_job(job):
    request = build_remote_request(as_requested(job), job, Path("packed").absolute(), may_inline=False)
    folders = {f"store://{key}": unpacked(str(path)) for key, path in request.files.items()}
    on_worker = prepared(job.model, Params(**map_leaves(request.params, lambda leaf: folders.get(leaf, leaf))))
    assert fingerprint_of(on_worker) == fingerprint_of(job)
    assert [item[1:] for item in items_of(on_worker)] == [item[1:] for item in items_of(job)]
    paths = {"folder_path", "mask_path", "control_path", "subset"}
    assert [dataset.model_dump(exclude=paths) for dataset in on_worker.process.datasets] == [
        dataset.settings.model_dump(exclude=paths) for dataset in job.datasets
    ]
    assert not any(dataset.skipped for dataset in on_worker.datasets)
    # The job file that is saved with the LoRA trains on the same items too.
    again = scan_datasets(Settings.from_env(), job.model, job.process)
    assert [dataset.items for dataset in again] == [dataset.items for dataset in job.datasets]
    assert [dataset.settings.model_dump(exclude={"subset"}) for dataset in again] == [
        dataset.settings.model_dump(exclude={"subset"}) for dataset in job.datasets
    ]
