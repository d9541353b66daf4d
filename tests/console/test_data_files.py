"""The requests behind an upload, and the small copies that the Data page shows."""

import io
import json
from pathlib import Path

from PIL import Image

from lorapod.console.dataset import ConsoleDataset
from lorapod.console.dataset_view import still_url
from tests.support.media import PLACE, located_exif
from tests.support.uploads import captions, picture, upload


def test_a_file_that_did_not_arrive_is_named_and_no_name_leaves_the_dataset(states, tab, tmp_path):
    for number in (0, 2):
        tab.post(f"/data/uploads/1-2/{number}", content=picture(number))

    names = json.dumps(["a.png", "lost.png", "../../../../out.png"]) + " " * 2**21  # as long as a large folder's
    report = tab.post("/data/uploads/1-2", files={"listing": names.encode()}).json()["fragments"]["report"]

    assert "did not arrive" in report.partition("lost.png")[2]
    assert captions(states[-1].dataset) == [("a.png", "")]
    assert list(tmp_path.rglob("out.png")) == []
    assert list(Path(states[-1].dataset.folder, "uploads").iterdir()) == []


def test_a_thumbnail_is_upright_has_no_metadata_and_goes_with_its_picture(states, tab):
    dataset = states[-1].dataset
    content = io.BytesIO()
    Image.new("RGB", (1200, 600)).save(content, "JPEG", exif=located_exif(orientation=6))
    upload(dataset, {"a.jpg": content.getvalue()})
    address = still_url(dataset.record.items[0].file)

    thumbnail = tab.get(address).content
    assert Image.open(io.BytesIO(thumbnail)).size == (240, 480)
    assert PLACE not in thumbnail

    dataset.clear()
    ConsoleDataset(dataset.folder)
    assert [path.name for path in dataset.folder.rglob("*") if path.is_file()] == ["items.json"]
    assert "cannot be shown" in tab.get(address).json()["error"]
