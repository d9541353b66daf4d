"""The folders of kohya's trainer, and OneTrainer's files beside the images."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from lorapod.config.job_file import parse_process
from lorapod.core.settings import Settings
from lorapod.data.scan import scan_datasets
from lorapod.models import MODELS
from lorapod.worker.backends.upstream_dataset import export_datasets
from tests.support.intake import error_of, inspect, unpacked
from tests.support.layouts import assert_packs_to_the_same_job, fingerprint_of, items_of, report, scanned, write

KOHYA = [
    ("img/10_ohwx woman/a.png", "ohwx woman", 10, False),
    ("img/10_ohwx woman/b.png", "her own", 10, False),
    ("reg/1_woman/a.png", "woman", 1, True),
]


@pytest.fixture
def kohya():
    texts = {"img/10_ohwx woman/b.txt": "her own", "model/config_lora.toml": "learning_rate = 1e-4", "log/events": "x"}
    caches = dict.fromkeys(("img/10_ohwx woman/a_0512x0512_flux.npz", "reg/1_woman/a_wan_te.safetensors"), "x")
    write(*(name for name, *_ in KOHYA), "model/sample/e01.png", texts=texts | caches)


@pytest.mark.usefixtures("kohya")
@pytest.mark.parametrize("as_zip", [False, True])
def test_kohyas_folders_give_captions_repeats_and_regularisation(as_zip):
    job = scanned(dataset_path=unpacked(shutil.make_archive("all", "zip", ".", "data")) if as_zip else "data")
    assert items_of(job) == KOHYA
    assert [entry["file"] for entry in job.report["skipped"]] == ["model/config_lora.toml", "model/sample/e01.png"]
    assert not any("despite their names" in warning for warning in job.warnings)
    assert_packs_to_the_same_job(job)


@pytest.mark.usefixtures("kohya")
def test_the_requests_captions_come_before_a_folders_name_but_never_reach_reg():
    job = scanned(default_caption="a photo of ohwx")
    assert [caption for _, caption, *_ in items_of(job)] == ["a photo of ohwx", "her own", "woman"]
    assert_packs_to_the_same_job(job)
    assert any("will generate 2 captions" in warning for warning in report(caption="missing")["warnings"])


@pytest.mark.usefixtures("kohya")
def test_a_part_of_kohyas_folders_as_the_dataset():
    job = scanned(dataset_path="data/img")
    assert [item[1:] for item in items_of(job)] == [item[1:] for item in KOHYA[:2]]
    assert any("reg/ beside img/ is not used" in warning for warning in job.warnings)
    job = scanned(dataset_path="data/img/10_ohwx woman")
    assert items_of(job) == [("a.png", "ohwx woman", 1, False), ("b.png", "her own", 1, False)]
    assert_packs_to_the_same_job(job)
    for folder in ("data/reg", "data/reg/1_woman"):
        assert "only regularisation images" in error_of(dataset_path=folder)


@pytest.mark.usefixtures("kohya")
@pytest.mark.parametrize(
    ("subject", "reg"),
    [
        ("data/img", {"folder_path": "data/reg", "is_reg": True}),
        ("data/img/10_ohwx woman", {"folder_path": "data/reg/1_woman"}),
    ],
)
def test_kohyas_folders_as_two_datasets(subject, reg):
    job = scanned(dataset_path=subject, config={"datasets": [{}, reg]})
    assert [item[1:] for item in items_of(job)] == [item[1:] for item in KOHYA]
    assert_packs_to_the_same_job(job)


@pytest.mark.usefixtures("kohya")
def test_a_job_file_reads_the_same_job():
    job = scanned()
    entry = job.block["datasets"][0] | {"subset": None, "is_reg": False, "default_caption": ""}
    datasets = scan_datasets(Settings.from_env(), MODELS["flux_dev"], parse_process(job.block | {"datasets": [entry]}))
    assert [(each.items, each.origin) for each in datasets] == [(each.items, each.origin) for each in job.datasets]


@pytest.mark.usefixtures("kohya")
def test_ai_toolkit_gets_the_captions_and_the_regularisation():
    job = scanned()
    export_datasets(job.datasets, job.block, Path("plain"))
    exported = [
        (Path(entry["folder_path"], "000000.txt").read_text(), entry["num_repeats"], entry.get("is_reg", False))
        for entry in job.block["datasets"]
    ]
    assert exported == [("ohwx woman", 10, False), ("woman", 1, True)]


def test_reg_beside_plain_photos_changes_the_job_but_alone_is_a_name():
    write("Reg/a.png")
    assert items_of(scanned()) == [("Reg/a.png", "", 1, False)]
    write("b.png")
    job = scanned()
    assert items_of(job) == [("b.png", "", 1, False), ("Reg/a.png", "", 1, True)]
    with_reg = fingerprint_of(job)
    Path("data/Reg").rename("data/more")
    assert fingerprint_of(scanned())["pixels"] != with_reg["pixels"]
    assert "subsets" not in fingerprint_of(scanned())


def test_onetrainers_masks_are_used_and_its_other_files_are_not_trained():
    write("a.jpg", "b.png", "a-condlabel.png", "gone-masklabel.png", "reg/c.png", "reg/c-masklabel.png")
    Image.new("L", (64, 64), 255).save("data/a-masklabel.png")
    found = report()
    masks = [(item["file"], item["mask"]) for item in found["items"]]
    assert masks == [("a.jpg", "a-masklabel.png"), ("b.png", None), ("reg/c.png", "c-masklabel.png")]
    assert [entry["file"] for entry in found["skipped"]] == ["a-condlabel.png", "gone-masklabel.png"]
    assert "Images without a mask are learned in full: b.png." in found["warnings"]
    assert_packs_to_the_same_job(scanned())


@pytest.mark.parametrize("content", ["[]", "{", '[{"keys": {"mask_path": "/"}}]', '[{"keys": {"num_repeats": 0}}]'])
def test_a_packed_archive_can_set_only_a_layouts_keys(content):
    write("0/folder_path/a.png", texts={"lorapod-subsets": content})
    assert "lorapod-subsets is damaged" in error_of(dataset_path="data")


@pytest.mark.parametrize(
    ("table", "text"),
    [("metadata.csv", "file_name,text\nreg/a.png,a woman\n"), ("captions.json", '{"reg/a.png": "a woman"}')],
)
def test_a_table_above_reg_captions_its_images_and_no_others(table, text):
    write("a.png", "b.png", "reg/a.png", texts={table: text, "b.json": '{"caption": "her own"}', "notes.json": "[1]"})
    job = scanned()
    assert items_of(job) == [("a.png", "", 1, False), ("b.png", "her own", 1, False), ("reg/a.png", "a woman", 1, True)]
    assert [entry["file"] for entry in job.report["skipped"]] == ["notes.json"]


def test_other_names_of_kohyas_folders():
    write("img/100_OHWX/a.png", "class/1_man/a.png", "reg_dog/1_dog/a.png", "class_2019/a.png")
    assert [item[1:] for item in items_of(scanned())] == [
        ("", 1, False),
        ("OHWX", 100, False),
        ("man", 1, True),
        ("dog", 1, True),
    ]


def test_fals_masks_are_told_from_photos_by_their_pixels():
    write("a.jpg", "woman.jpg", "woman_mask.jpg")
    mask = Image.new("RGB", (64, 64))
    mask.paste("white", (13, 13, 50, 50))
    mask.save("data/a_mask.jpg")
    masks = [(item["file"], item["mask"]) for item in report()["items"]]
    assert masks == [("a.jpg", "a_mask.jpg"), ("woman.jpg", None), ("woman_mask.jpg", None)]
    assert_packs_to_the_same_job(scanned())


def test_bad_files_are_counted_once_and_named_with_their_dataset():
    write("a.png", "reg/a.png", texts={"z.png": "no", "reg/z.png": "no"})
    write("a.png", texts={"z.png": "no"}, root="bob")
    result = inspect(datasets=["data", "bob"])
    assert result["error"].startswith("3 files cannot be trained")
    assert result["error"].count("cannot be trained") == 1
    assert "In dataset 2: z.png " in result["error"]
    assert (len(result["files"]), result["dataset"]["count"]) == (3, 3)
