"""The worker's own way from params to datasets."""

import asyncio
import functools
import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

from lorapod.config.request import Params
from lorapod.core.settings import Settings
from lorapod.data.views import View
from lorapod.models import MODELS
from lorapod.preflight.dataset import fetch_and_scan
from lorapod.preflight.validate import check_request, with_datasets
from lorapod.sources.fetch_task import FetchTask, fetch_all
from lorapod.worker.context import Context
from tests.support.handler import send
from tests.support.media import photo

CAPTIONS = ["a café, at “dusk”", "the cat\u2019s whiskers\nin close-up", "crème brûlée; a spoon"]
STEMS = ["a", "b é", "c.1"]


def prepared(model, params):
    context = Context(settings=Settings.from_env(), job_id="1")
    job = check_request(context.settings, model, params, "n", context.redactor)
    return with_datasets(
        context.settings,
        job,
        *asyncio.run(fetch_and_scan(job, Path(tempfile.mkdtemp(dir=Path.cwd())), context.settings, context.stop)),
    )


def trained(key="flux_dev", **params):
    """What the trainer would be given for each item: pixels, caption and the controls' pixels."""

    def pixels(path, **options):
        return b"".join(frame.tobytes() for frame in View(path=path, size=(48, 32), **options).read())

    (dataset,) = prepared(MODELS[key], Params(**params)).datasets
    return [
        (
            pixels(item.path, frames=item.frames),
            dataset.caption_of(item),
            [pixels(c.path, kind="control") for c in item.controls],
        )
        for item in dataset.items
    ]


def inspect(key="flux_dev", **params):
    return send({"action": "inspect", "model": key, "params": params})


def error_of(key="flux_dev", code="dataset", **params):
    result = inspect(key, **params)
    assert (result["status"], result.get("code")) == ("error", code), result
    return result["error"]


def clean_files():
    """Name -> content, for three captioned photos."""
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        for n, (stem, caption) in enumerate(zip(STEMS, CAPTIONS, strict=True)):
            files[f"{stem}.png"] = photo(Path(folder, "p.png"), (96, 64), n).read_bytes()
            files[f"{stem}.txt"] = caption.encode()
    return files


def write_folder(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return str(folder)


def unpacked(archive):
    """Unpack an archive as the worker's child process does, but in this process. Return the dataset's folder."""
    task = FetchTask(sources={archive: "dataset_path"}, folder=Path(tempfile.mkdtemp(dir=Path.cwd())))
    (result,) = fetch_all(task)
    assert result.problem is None
    return result.folder


@functools.cache
def clean_twin():
    return trained(dataset_path=write_folder("clean", clean_files()))


class _LegacyInfo(zipfile.ZipInfo):
    """Writes its name's bytes with no UTF-8 flag, as Windows and macOS do."""

    __slots__ = ("encoding",)

    def _encodeFilenameFlags(self):
        return self.filename.encode(self.encoding), self.flag_bits


def zipped(files, encoding=None, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            info = (_LegacyInfo if encoding else zipfile.ZipInfo)(name)
            if encoding:
                info.encoding = encoding
            archive.writestr(info, content, method)
    return data.getvalue()


def tarred(files, compression="", **options):
    """A value may also be a dict of TarInfo's fields, for an entry with no content."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}", **options) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            for field, value in (content if isinstance(content, dict) else {"size": len(content)}).items():
                setattr(info, field, value)
            if isinstance(content, dict):  # addfile would refuse a false size
                archive.fileobj.write(info.tobuf(archive.format, archive.encoding, archive.errors))
            else:
                archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def write_file(content, name="upload"):
    Path(name).write_bytes(content)
    return name
