import http.server
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lorapod.config.request import Params
from lorapod.config.schema import DatasetConfig
from lorapod.console.dataset.trained_parts import TrainedParts
from lorapod.models import MODELS
from tests.support import eventually
from tests.support.footage import shot, write_video
from tests.support.intake import prepared
from tests.support.uploads import captions, fates, id_of, picture, upload, zipped


def trained(dataset, key="flux_dev", **params):
    params |= dataset.source_params(with_controls=bool(MODELS[key].max_controls))
    return [item for each in prepared(MODELS[key], Params(**params)).datasets for item in each.items]


def test_pictures_of_one_stem_keep_their_own_captions(dataset):
    upload(dataset, {"IMG_1.png": picture(1), "IMG_1.txt": "a cat"})
    upload(dataset, {"IMG_1.jpg": picture(2, "JPEG")})
    assert [item.caption for item in trained(dataset)] == ["a cat", ""]

    report = upload(dataset, {"IMG_1.txt": "which one?"})
    assert fates(report) == {"IMG_1.txt": "left out"}
    assert "IMG_1.png, IMG_1.jpg" in report.lines[0].detail

    upload(dataset, {"IMG_1.jpg.txt": "a dog"})
    dataset.set_caption(id_of(dataset, "IMG_1.png"), "")
    assert [item.caption for item in trained(dataset)] == ["", "a dog"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "text",
    [
        {"a.txt": "a cat"},
        {"metadata.csv": "file_name,text\na.png,a cat"},
        {"my.json": '{"a.png": "a cat"}'},
        {"a.json": '{"caption": "a cat"}'},
    ],
)
def test_a_caption_may_come_before_or_after_its_picture(dataset, text, order):
    for files in [text, {"trip/a.png": picture(1)}][::order]:
        assert upload(dataset, files).lines
    assert captions(dataset) == [("trip/a.png", "a cat")]
    assert not dataset.record.waiting


def test_tables_add_up_and_a_cleared_caption_stays_cleared(dataset):
    first = {"a.png": picture(1), "b.png": picture(2), "metadata.csv": "file_name,text\na.png,A\nb.png,B\nz.png,Z"}
    upload(dataset, first)
    dataset.set_caption(id_of(dataset, "a.png"), "")
    upload(dataset, {"c.png": picture(3), "metadata.csv": "file_name,text\nc.png,C"})
    upload(dataset, first)
    upload(dataset, {"z.png": picture(4)})
    assert [item.caption for item in trained(dataset)] == ["", "B", "C", "Z"]


def test_a_folder_again_changes_nothing_but_a_new_caption_does(dataset):
    folder = {"trip/a.png": picture(1), "trip/a.txt": "old"}
    upload(dataset, folder)
    dataset.set_caption(id_of(dataset, "trip/a.png"), "edited")
    assert upload(dataset, folder).undo is None
    assert fates(upload(dataset, {"copy.png": picture(1)})) == {"copy.png": "already there"}

    report = upload(dataset, {"a.txt": "new"})
    assert captions(dataset) == [("trip/a.png", "new")]
    assert "was: edited" in report.lines[0].detail
    dataset.undo(report.undo)
    assert captions(dataset) == [("trip/a.png", "edited")]


def test_a_good_copy_replaces_a_damaged_file(dataset):
    assert fates(upload(dataset, {"a.png": picture(1)[:60], "a.txt": "a cat"}))["a.png"] == "damaged"
    assert fates(upload(dataset, {"a.png": picture(1)})) == {"a.png": "replaced"}
    assert [item.caption for item in trained(dataset)] == ["a cat"]


@pytest.mark.parametrize("order", [1, -1])
def test_loose_pairs_leave_those_of_a_zip_alone(dataset, order):
    upload(dataset, {"pairs.zip": zipped({"before/x.png": picture(1), "after/x.png": picture(2)})})
    for name, before, after in (("y.png", 3, 4), ("x.png", 5, 6)):
        for role, number in [("before", before), ("picture", after)][::order]:
            upload(dataset, {name: picture(number)}, role=role)
    items = trained(dataset, "qwen_image_edit_2511")
    pairs = {item.controls[0].path.read_bytes(): item.path.read_bytes() for item in items}
    assert pairs == {picture(number): picture(number + 1) for number in (1, 3, 5)}


def test_a_mask_waits_for_its_picture(dataset):
    assert fates(upload(dataset, {"a_mask.png": picture(1)}, role="mask")) == {"a_mask.png": "waiting"}
    upload(dataset, {"a.png": picture(2), "b.png": picture(3)})
    assert [item.mask and item.mask.read_bytes() for item in trained(dataset)] == [picture(1), None]


def test_every_file_that_is_not_trained_gets_a_reason(dataset, tmp_path):
    files = {
        "empty.zip": zipped({}),
        "broken.zip": b"PK\x03\x04 and no more",
        "letter.docx": zipped({"docProps/thumbnail.jpeg": picture(1, "JPEG")}),
        "talk.pptx": zipped({"docProps/thumbnail.jpeg": picture(1, "JPEG")}),
        "notes.md": "# notes",
        "settings.json": '{"a": 1}',
        "scan.pdf": "%PDF-1.4",
        "../out.png": picture(1),
    }
    report = upload(dataset, files)
    assert dataset.is_empty()
    assert sorted(line.name for line in report.lines) == sorted(files)
    assert all(line.detail and str(tmp_path) not in line.detail for line in report.lines)


def test_a_video_is_one_item_whose_windows_keep_their_captions(dataset):
    write_video(Path("walk.mp4"), shot(0, 20))
    upload(dataset, {"walk.mp4": Path("walk.mp4").read_bytes(), "walk.txt": "a walk"})
    (item,) = dataset.record.items
    options = DatasetConfig(folder_path="unused", num_frames=9, fps=16, shrink_video_to_frames=False)
    trained_parts = TrainedParts(dataset.files)
    parts = eventually(lambda: trained_parts.of(item, MODELS["wan21_1b"], options))
    upload(dataset, {"metadata.csv": f"file_name,text\nwalk{parts[1].window}.mp4,the end"})

    assert dataset.has_clips()
    windows = [(each.frames, each.caption) for each in trained(dataset, "wan21_1b", num_frames=9)]
    assert windows == [(parts[0].frames, "a walk"), (parts[1].frames, "the end")]
    assert "still images" in trained_parts.of(item, MODELS["flux_dev"], options)


def test_an_edit_goes_through_while_an_upload_is_read(dataset):
    upload(dataset, {"a.png": picture(1)})

    def slow_files():
        with ThreadPoolExecutor() as pool:
            pool.submit(dataset.set_caption, id_of(dataset, "a.png"), "typed meanwhile").result()
        yield "b.png", io.BytesIO(picture(2))

    dataset.add_files(slow_files())
    assert captions(dataset) == [("a.png", "typed meanwhile"), ("b.png", "")]


def test_a_text_file_wins_over_a_table_and_a_stray_one_over_nothing(dataset):
    upload(dataset, {"x/a.png": picture(1), "x/a.txt": "own", "old/a.txt": "stray", "b.png": picture(2)})
    upload(dataset, {"metadata.csv": "file_name,text\nb.png,row", "b.txt": "file"})
    assert captions(dataset) == [("b.png", "file"), ("x/a.png", "own")]


def test_a_toml_for_clips_keeps_its_frames(dataset):
    write_video(Path("walk.mp4"), shot(0, 20))
    toml = '[[datasets]]\nvideo_directory = "clips"\ntarget_frames = [9]\nframe_extraction = "head"'
    upload(dataset, {"clips/walk.mp4": Path("walk.mp4").read_bytes(), "dataset.toml": toml})
    assert [len(item.frames) for item in trained(dataset, "wan21_1b")] == [9]


def test_a_link_is_kept_without_its_secret_until_an_edit(dataset, monkeypatch):
    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    Path("a.zip").write_bytes(zipped({"a.png": picture(1)}))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        link = f"http://127.0.0.1:{server.server_port}/a.zip"
        dataset.add_link(f"{link}?sig=opensesame")
        server.shutdown()
    assert dataset.link.startswith(link)
    assert "opensesame" not in (dataset.folder / "items.json").read_text()
    dataset.set_caption(id_of(dataset, "a.png"), "a cat")
    assert dataset.link is None
