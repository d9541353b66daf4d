import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from lorapod.data.holdout import holdout_count
from lorapod.data.similar import SimilarGroups
from tests.support.intake import error_of, inspect
from tests.support.media import clip, photo, photos

NEAR = {
    "smaller": lambda picture: picture.reduce(2),
    "mirrored": ImageOps.mirror,
    "brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.1),
    "cropped": lambda picture: picture.crop((4, 2, 254, 252)),
}


def held_out(key="flux_dev", **params):
    result = inspect(key, **params)
    assert result["status"] == "success", result
    return result["dataset"]["held_out"]


@pytest.mark.parametrize("holdout, groups", [(1, 1), (5, 1), (9, 1), (10, 2), (0.5, 2)])
def test_near_duplicates_stay_on_one_side(tmp_path, holdout, groups):
    for which in range(4):
        with Image.open(photo(tmp_path / "data" / f"{which}.png", (256, 256), which)) as picture:
            for name, change in NEAR.items():
                change(picture).save(tmp_path / "data" / f"{which}-{name}.jpg", quality=60)
    names = held_out(dataset_path="data", validation={"holdout": holdout})
    assert (len(names), len({name[0] for name in names})) == (5 * groups, groups)


def test_no_seed_changes_the_choice_and_nothing_is_held_out_unasked(tmp_path):
    data = str(photos(tmp_path / "data", 4))
    assert len({tuple(held_out(dataset_path=data, validation=True, seed=seed)) for seed in range(4)}) == 1
    assert held_out(dataset_path=data) == held_out(dataset_path=data, validation=False) == []
    assert held_out(dataset_path=data, validation=False, config={"validation": True}) == []


def test_a_twin_in_another_dataset_is_held_out_too(tmp_path):
    datasets = [{"folder_path": str(photos(tmp_path / name, 4)), "is_reg": name == "reg"} for name in ("own", "reg")]
    first, second = held_out(validation=True, config={"datasets": datasets})
    assert first == second


def test_pairs_with_one_before_stay_together_unless_all_have_it(tmp_path):
    photos(tmp_path / "after", 4)
    for number in range(4):
        photo(tmp_path / "two" / f"{number}.png", which=number // 2 * 2)
        photo(tmp_path / "one" / f"{number}.png")
    pairs = {"key": "qwen_image_edit", "dataset_path": "after", "validation": True}
    assert held_out(**pairs, control_path="two") in (["0.png", "1.png"], ["2.png", "3.png"])
    assert len(held_out(**pairs, control_path="one")) == 1


def test_clips_that_fade_in_and_out_are_told_apart_by_what_lies_between(tmp_path):
    for number in range(4):
        with Image.open(photo(tmp_path / f"{number}.png", (64, 64), which=number // 2)) as picture:
            frames = [0, *[np.asarray(picture)] * (7 + number), 0]
        clip(tmp_path / "clips" / f"{number}.mp4", frames=len(frames), grey=frames.__getitem__)
    names = held_out("wan21_1b", dataset_path="clips", num_frames=9, validation=True)
    assert names in (["0.mp4", "1.mp4"], ["2.mp4", "3.mp4"])


def test_a_dataset_that_cannot_be_split_is_refused(tmp_path):
    assert "can hold out at most half" in error_of(dataset_path=str(photos(tmp_path / "one", 1)), validation=True)
    four = str(photos(tmp_path / "four", 4))
    assert "lower validation.holdout" in error_of(dataset_path=four, validation={"holdout": 3})
    for number in range(3):
        clip(tmp_path / "clips" / f"{number}.mp4", frames=9 + number)
    assert "all items look nearly the same" in error_of("wan21_1b", dataset_path="clips", num_frames=5, validation=True)


@pytest.mark.parametrize(
    "holdout, items, count", [(None, 2, 1), (None, 20, 3), (None, 900, 12), (0.1, 900, 90), (0.5, 3, 1), (4, 20, 4)]
)
def test_how_many(holdout, items, count):
    assert holdout_count(holdout, items) == count


def test_the_groups_are_those_that_comparing_every_pair_gives_so_that_stored_jobs_keep_their_holdout():
    rng = np.random.default_rng(0)
    scenes = rng.normal(128, 30, (15, 1, 2, 2, 3)).repeat(4, axis=2).repeat(4, axis=3)
    steps = rng.normal(0, 1, (15, 40, 8, 8, 3)) * rng.uniform(1, 13.5, (15, 40, 1, 1, 1))  # some break the chain
    pixels = (scenes + steps.cumsum(axis=1)).clip(0, 255).astype(np.uint8).reshape(-1, 8, 8, 3)
    pixels[::3] = pixels[::3, :, ::-1]
    pixels[::17, 0, 0, 0] ^= 64  # one value that is just within the tolerance, or just beyond it
    owners = np.concatenate([np.arange(580), rng.integers(0, 580, 20)])  # some items have several hashes

    centred = pixels.astype(np.int16) - pixels.mean(axis=(1, 2, 3), keepdims=True).round().astype(np.int16)
    labels = np.arange(580)
    for owner, thumbnail in zip(owners, centred, strict=True):
        for view in (thumbnail, thumbnail[:, ::-1]):
            gaps = np.abs(centred - view).reshape(600, -1)
            similar = owners[(gaps.mean(axis=1) <= 10) & (gaps.max(axis=1) <= 64)]
            labels[np.isin(labels, labels[similar])] = labels[owner]
    expected = {frozenset(np.flatnonzero(labels == label).tolist()) for label in set(labels)}

    groups = SimilarGroups([[thumbnail.tobytes() for thumbnail in pixels[owners == item]] for item in range(580)])
    assert all(set(labels[list(groups.some_of_group(item))]) == {labels[item]} for item in range(580))
    assert {frozenset(groups.take(item)) for item in rng.permutation(580).tolist()} - {frozenset()} == expected
    assert 15 < len(expected) < 300
