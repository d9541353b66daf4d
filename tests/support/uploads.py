"""Uploads into the console's dataset, without a browser."""

import io
import zipfile

from PIL import Image


def picture(number, kind="PNG"):
    data = io.BytesIO()
    Image.new("RGB", (64, 64), (number * 37 % 256, number * 91 % 256, 128)).save(data, kind)
    return data.getvalue()


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def upload(dataset, files, **options):
    """Add files, given as bytes or text by their names."""
    contents = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    return dataset.add_files([(name, io.BytesIO(data)) for name, data in contents.items()], **options)


def fates(report):
    return {line.name: line.fate for line in report.lines}


def captions(dataset):
    return [(item.name, item.caption) for item in dataset.record.items]


def id_of(dataset, name):
    return next(item.id for item in dataset.record.items if item.name == name)
