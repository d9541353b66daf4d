"""The packing of a source whose layout has divided it into subsets, or has set some of its keys.

Such a source stays one dataset of the request. So the job has the same fingerprint, whether it is packed or not.
"""

import itertools
import shutil
import zipfile
from pathlib import Path

from lorapod.client.upload.archive import pack_dataset
from lorapod.data import origin
from lorapod.data.items import ScannedDataset
from lorapod.preflight.validate import PreparedJob


def pack_sources(job: PreparedJob, folder: Path) -> list[dict[str, Path]]:
    """Write the archives of each of the request's datasets, and return them by the key that each replaces."""
    sources = itertools.groupby(job.datasets, key=lambda dataset: dataset.source)
    return [_pack_source(job, list(subsets), folder / str(index)) for index, subsets in sources]


def _pack_source(job: PreparedJob, subsets: list[ScannedDataset], folder: Path) -> dict[str, Path]:
    origins = [subset.origin for subset in subsets]
    if origins == [origin.SubsetOrigin()]:
        return pack_dataset(job, subsets[0], folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "folder_path.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(origin.PACKED_NAME), origin.ORIGINS.dump_json(origins))
        for number, subset in enumerate(subsets):
            for key, part in pack_dataset(job, subset, folder / str(number)).items():
                _move_files(part, archive, f"{number}/{key}/")
    return {"folder_path": path}


def _move_files(part: Path, archive: zipfile.ZipFile, prefix: str) -> None:
    with zipfile.ZipFile(part) as files:
        for name in files.namelist():
            info = zipfile.ZipInfo(prefix + name)  # Its date is fixed, which keeps the archive reproducible.
            with files.open(name) as source, archive.open(info, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
    part.unlink()
