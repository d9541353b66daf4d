"""A failure that is about bad files carries them as data."""

from pathlib import Path

import pytest

from lorapod.config.request import Params
from lorapod.data.bad_files import BadFilesError
from lorapod.models import MODELS
from tests.support.intake import inspect, prepared, write_folder
from tests.support.media import photo


def test_the_result_lists_the_bad_files():
    photo(Path("data/good.png"))
    write_folder("data", {"empty.jpg": b""})
    reason = "the file is empty: copy or download it again"
    for more in ({}, {"mask_path": "missing"}):
        result = inspect(dataset_path="data", **more)
        assert (result["code"], result["files"]) == ("dataset", [{"file": "empty.jpg", "reason": reason}])
    assert "files" not in inspect(dataset_path="missing")


def test_the_error_has_the_datasets_without_their_bad_files():
    photo(Path("mixed/a.png"))
    photo(Path("good/b.png"))
    write_folder(".", {"mixed/empty.jpg": b"", "bad/blank.jpg": b""})
    datasets = [{"folder_path": folder} for folder in ("mixed", "bad", "good")]
    with pytest.raises(BadFilesError) as caught:
        prepared(MODELS["flux_dev"], Params(config={"datasets": datasets}))
    assert [entry["file"] for entry in caught.value.files] == ["empty.jpg", "blank.jpg"]
    assert [[item.name for item in dataset.items] for dataset in caught.value.datasets] == [["a.png"], ["b.png"]]
