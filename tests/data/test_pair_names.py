"""Edit pairs as people name them."""

import pytest

from tests.support.intake import error_of
from tests.support.layouts import assert_packs_to_the_same_job, items_of, report, scanned, write

EDIT = "qwen_image_edit_2509"
BOTH = "flux2_klein_4b"  # it generates and edits
# A control, its target and their caption.
NAMINGS = [
    ("{}_before.jpg", "{}_after.jpg", "{}.txt"),
    ("{}-BEFORE.jpg", "{}-After.png", "{}-After.txt"),
    ("{}_start.png", "{}_end.png", "{}_start.txt"),
    ("before_{}.png", "after_{}.png", "{}.txt"),
    ("input/{}.png", "output/{}.jpg", "output/{}.txt"),
    ("originals/{}.png", "edited/{}.png", "originals/{}.txt"),
    ("set/source/{}.png", "set/target/{}.png", "set/{}.txt"),
    ("src/{}_src.png", "dst/{}_dst.png", "{}.txt"),
    ("conditioning_images/{}.png", "images/{}.png", "images/{}.txt"),
    ("{}.jpg", "{}-Edit.jpg", "{}.txt"),
    ("{}.jpg", "{} (edited).jpg", "{} (edited).txt"),
    ("{}-condlabel.png", "{}.png", "{}.txt"),
    ("{}/before.jpg", "{}/after.jpg", "{}/prompt.txt"),
    ("{}/input.jpg", "{}/output.jpg", "{}/caption.txt"),
    ("before/{}_before.png", "after/{}_after.png", "before/{}_before.txt"),
]
STEMS = ("1", "10", "IMG_2")


def pairs_of(job):
    (dataset,) = job.datasets
    return sorted(([control.name for control in item.controls], item.name, item.caption) for item in dataset.items)


def write_pairs(control, target, caption):
    for stem in STEMS:
        write(control.format(stem), target.format(stem), texts={caption.format(stem): f"edit {stem}"})
    return sorted(([control.format(stem)], target.format(stem), f"edit {stem}") for stem in STEMS)


@pytest.mark.parametrize("naming", NAMINGS, ids=lambda naming: naming[1])
def test_each_naming_gives_its_pairs_and_captions(naming):
    expected = write_pairs(*naming)
    job = scanned(EDIT)
    assert pairs_of(job) == pairs_of(scanned(BOTH)) == expected
    assert job.report["skipped"] == []
    assert_packs_to_the_same_job(job)


@pytest.mark.parametrize("naming", [("{}_A.png", "{}_B.png", "{}.txt"), ("originals/{}.png", "{}.png", "{}.txt")])
def test_namings_that_plain_photos_have_count_only_for_a_model_that_needs_pairs(naming):
    expected = write_pairs(*naming)
    assert pairs_of(scanned(EDIT)) == expected
    assert report(BOTH)["count"] == 6


@pytest.mark.parametrize("naming", [NAMINGS[0], NAMINGS[4], NAMINGS[9]])
def test_a_model_without_controls_trains_on_both_sides(naming):
    write_pairs(*naming)
    assert report()["count"] == 6


def test_a_model_that_generates_and_edits_goes_by_the_majority_and_says_so():
    write("a.png", "a-Edit.png")
    assert "so the job learns an edit" in " ".join(report(BOTH)["warnings"])
    write("b.png")
    assert "b.png has no control image or result" in error_of(BOTH, dataset_path="data")
    write("c.png", "d.png")
    found = report(BOTH)
    assert (found["count"], "Only 2 of 5 images are named as pairs" in found["warnings"][0]) == (5, True)


def test_several_controls():
    write("a_start.png", "a_start2.png", "a_start3.png", "a_end.png", "b_start.png", "b_end.png")
    job = scanned(EDIT)
    assert [pair[0] for pair in pairs_of(job)] == [["a_start.png", "a_start2.png", "a_start3.png"], ["b_start.png"]]
    assert_packs_to_the_same_job(job)
    assert "a_end.png has 3 control images" in error_of("qwen_image_edit", dataset_path="data")
    write("b_start.jpg")
    assert "b_end.png has two control images, b_start.jpg and b_start.png" in error_of(EDIT, dataset_path="data")


def test_the_number_of_a_pairs_own_folder_is_no_repeat_count():
    write("1_hall/before.png", "1_hall/after.png", "2_bath/before.png", "2_bath/after.png")
    job = scanned(EDIT)
    assert [item[1:3] for item in items_of(job)] == [("", 1), ("", 1)]
    assert_packs_to_the_same_job(job)


def test_an_instruction_for_all_pairs_wins_over_the_caption_of_a_control():
    write("after/a.png", "before/a.png", texts={"before/a.txt": "a cat"})
    found = report(EDIT, default_caption="draw it")
    assert (found["items"][0]["caption"], found["skipped"][0]["file"]) == ("draw it", "before/a.txt")


@pytest.mark.parametrize(
    ("control", "target"),
    [
        ("control/a_.png", "target/a.png"),
        ("input/kitchen 1.png", "output/kitchen1.png"),
        ("cta_before.png", "cat_after.png"),
        ("x_start.png", "y_end.png"),
    ],
)
def test_a_near_miss_names_both_sides(control, target):
    write(control, target)
    error = error_of(EDIT, dataset_path="data")
    assert (control in error, f"{target} has no control image" in error) == (True, True)


def test_shapes_must_agree_only_for_a_model_that_aligns_a_pair():
    write("a_after.png", "b_after.png")
    write("a_before.png", size=(96, 64))
    write("b_before.png", size=(128, 128))
    shapes = "differ in shape: a_before.png (96x64) and a_after.png (64x64). "
    assert shapes in " ".join(report("qwen_image_edit")["warnings"])
    assert "shape" not in " ".join(report(EDIT)["warnings"])
    assert "differ in shape: a_before.png (96x64) and a_after.png (64x64). " in " ".join(
        report("flux3_klein")["warnings"]
    )


def test_both_the_folder_and_the_file_may_be_marked():
    write("Originals/1.jpg", "Edited/1-Edit.jpg", "Originals/2_orig.jpg", "Edited/2.jpg")
    pairs = [(item["control_files"], item["file"]) for item in report(EDIT)["items"]]
    assert pairs == [(["Originals/1.jpg"], "Edited/1-Edit.jpg"), (["Originals/2_orig.jpg"], "Edited/2.jpg")]
