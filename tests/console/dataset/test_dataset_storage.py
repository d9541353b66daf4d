import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from lorapod.config.request import Params
from lorapod.console.dataset import ConsoleDataset
from lorapod.console.dataset.record import DatasetConcept
from lorapod.core.errors import JobError
from lorapod.models import MODELS
from tests.support import FORMAT_1
from tests.support.intake import prepared
from tests.support.layouts import assert_packs_to_the_same_job, items_of, scanned, write
from tests.support.uploads import captions, id_of, picture, upload

TOML = """
[[datasets]]
resolution = 256
[[datasets.subsets]]
image_dir = "cats"
num_repeats = 3
flip_aug = true
caption_prefix = "photo,"
[[datasets.subsets]]
image_dir = "5_dogs"
class_tokens = "sks dog"
[[datasets.subsets]]
image_dir = "others"
is_reg = true
class_tokens = "animal"
"""
LAYOUTS = {
    "kohya": ("flux_dev", ["img/10_ohwx woman/a.png", "img/2_b/a.png", "reg/1_woman/c.png"], {"img/2_b/a.txt": "B"}),
    "toml": ("flux_dev", ["cats/a.png", "5_dogs/a.png", "others/c.png"], {"d.toml": TOML, "cats/a.txt": "a cat"}),
    "masks": ("flux_dev", ["a.png", "a-masklabel.png", "b.png"], {}),
    "controls": ("flux2_klein_4b", ["target/a.png", "control_1/a.png", "control_2/a.png"], {"target/a.txt": "do"}),
    "named": ("flux2_klein_4b", ["a_before.png", "a_after.png"], {"a.txt": "do"}),
    "folders": ("flux2_klein_4b", [f"{n}_x/{side}.png" for n in (1, 2) for side in ("before", "after")], {}),
}


def as_trained(job):
    paths = {"folder_path", "mask_path", "control_path", "subset", "trigger_word"}
    return items_of(job), [
        (
            each.settings.model_dump(exclude=paths),
            job.process.trigger_of(each.settings),
            [path and path.read_bytes() for path in (item.path, item.mask, *(c.path for c in item.controls))],
        )
        for each in job.datasets
        for item in each.items
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_as_it_does_from_the_command_line(dataset, layout):
    key, pictures, texts = LAYOUTS[layout]
    write(*pictures, texts=texts)
    files = {name: Path("data", name).read_bytes() for name in (*pictures, *texts)}
    assert not upload(dataset, files).having("left out")
    assert upload(dataset, files).undo is None

    params = dataset.source_params(with_controls=True)
    job = prepared(MODELS[key], Params(**params, trigger_word="zwx"))

    assert as_trained(job) == as_trained(scanned(key, trigger_word="zwx"))
    assert not any(each.skipped for each in job.datasets)
    assert_packs_to_the_same_job(job)
    dataset.replace_with(params, None, None)
    again = prepared(MODELS[key], Params(**dataset.source_params(with_controls=True), trigger_word="zwx"))
    assert as_trained(again) == as_trained(job)


def test_undo_restores_the_place_and_keeps_later_edits(dataset):
    upload(dataset, {"a.png": picture(1), "b.png": picture(2), "b.txt": "B", "c.png": picture(3)})
    removed = id_of(dataset, "b.png")
    token = dataset.remove([removed])
    dataset.set_caption(id_of(dataset, "c.png"), "C")
    with pytest.raises(JobError, match="removed"):
        dataset.set_caption(removed, "late")
    dataset.undo(token)
    dataset.set_caption(removed, "generated", only_if_empty=True)
    assert captions(dataset) == [("a.png", ""), ("b.png", "B"), ("c.png", "C")]

    token = dataset.clear()
    upload(dataset, {"d.png": picture(4)})
    dataset.undo(token)
    assert [name for name, _ in captions(dataset)] == ["a.png", "b.png", "c.png", "d.png"]


def test_concepts_become_datasets(dataset):
    upload(dataset, {"a.png": picture(1), "b.png": picture(2)})
    bob = DatasetConcept(name="Bob", trigger_word="b0b", repeats=2)
    dataset.save_concept(bob)
    dataset.move([id_of(dataset, "b.png")], bob.id)
    dataset.undo(dataset.remove_concept(bob.id))
    job = prepared(MODELS["flux_dev"], Params(**dataset.source_params(with_controls=False)))
    assert items_of(job) == [("a.png", "", 1, False), ("b.png", "", 2, False)]
    assert job.datasets[1].settings.trigger_word == "b0b"

    dataset.replace_with(dataset.source_params(with_controls=False), None, None)
    assert [(each.name, each.trigger_word) for each in dataset.record.concepts] == [("Main", ""), ("Bob", "b0b")]


def test_a_snapshot_outlasts_edits_and_restarts_and_goes_with_its_job(dataset):
    upload(dataset, {"a.png": picture(1)})
    params = dataset.source_params(with_controls=False)
    assert ConsoleDataset(dataset.folder).source_params(with_controls=False) == params
    dataset.clear()

    dataset = ConsoleDataset(dataset.folder)
    dataset.remove_unused_snapshots(
        [SimpleNamespace(request={"params": {"datasets": [{"path": params["dataset_path"]}]}})]
    )
    assert not any(dataset.files.folder.iterdir())
    assert Path(params["dataset_path"], "a.png").read_bytes() == picture(1)
    dataset.remove_unused_snapshots([])
    assert not Path(params["dataset_path"]).exists()


def test_a_jobs_relative_path_is_read_from_its_own_folder(dataset, tmp_path):
    write("wrong.png")
    write("a.png", root="project/data")
    write(texts={"a.txt": "generated"}, root="captions")
    upload(dataset, {"mine.png": picture(200)})
    for cwd in (None, tmp_path / "gone"):
        with pytest.raises(JobError, match="not on this computer"):
            dataset.replace_with({"dataset_path": "data"}, cwd, None)

    report = dataset.replace_with({"dataset_path": "data"}, tmp_path / "project", tmp_path / "captions")
    assert captions(dataset) == [("a.png", "generated")]
    dataset.undo(report.undo)
    assert captions(dataset) == [("mine.png", "")]


def test_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "console/dataset", tmp_path / "dataset")
    write("pictures/more (2)/red.png", "before/more (2)/red.png", root=folder)
    (tmp_path / "desk.json").write_text('{"link": "hf://anna/photos"}')
    for _ in range(2):
        dataset = ConsoleDataset(folder)
        assert dict(captions(dataset)) == {
            "blue.png": "an edited caption",
            "red.png": "a red square",
            "more (2)/red.png": "",
        }
        assert [item.name for item in dataset.record.items if item.controls] == ["more (2)/red.png"]
        assert dataset.link == "hf://anna/photos"
        assert not dataset.notice


def test_a_damaged_record_loses_no_file(dataset):
    upload(dataset, {"a.png": picture(1)})
    (dataset.folder / "items.json").write_text("{")
    notice = ConsoleDataset(dataset.folder).notice
    ConsoleDataset(dataset.folder)
    (kept,) = dataset.folder.glob("kept-*/files/*")
    assert kept.read_bytes() == picture(1)
    assert str(kept.parent.parent) in notice
