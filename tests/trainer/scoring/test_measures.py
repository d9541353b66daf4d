"""The scores with the real encoder, on scikit-image's photos."""

from pathlib import Path

from PIL import Image, ImageOps
from skimage import data

from lorapod.config.schema import DatasetConfig, ProcessConfig
from lorapod.data.items import Item, ScannedDataset
from lorapod.formats.scores import COPY, MAX_REFERENCES
from lorapod_trainer.scoring.encoder import ImageEncoder
from lorapod_trainer.scoring.measures import copying, drift, likeness
from lorapod_trainer.scoring.references import reference_paths


def test_the_scores_tell_a_subject_from_its_background_and_from_a_copy(dinov2):
    encode = ImageEncoder(dinov2).encode
    cat, woman, coffee = (Image.fromarray(pixels) for pixels in (data.chelsea(), data.astronaut(), data.coffee()))

    def in_front_of(background, subject, corner):
        picture = background.resize((448, 448))
        picture.paste(subject.resize((300, 300)), corner)
        return encode(picture)

    bricks, grass = (Image.fromarray(pixels).convert("RGB") for pixels in (data.brick(), data.grass()))
    reference = in_front_of(bricks, cat, (20, 20))
    elsewhere = in_front_of(grass, cat, (130, 130))
    another_subject = in_front_of(bricks, coffee, (20, 20))
    assert likeness(elsewhere, [reference]) > likeness(another_subject, [reference]) + 0.2
    assert drift(reference, reference) < 1e-4 < drift(reference, elsewhere) < drift(reference, another_subject)

    references = [reference, encode(woman)]
    assert copying(encode(ImageOps.mirror(woman)), references) > COPY > copying(encode(cat), references)


def test_the_references_are_few_trained_pictures_of_the_subject_with_the_previewed_ones_first():
    def dataset(names, **settings):
        items = [Item(name=name, path=Path(name), size=(1, 1), caption=name, held_out=name == "7") for name in names]
        return ScannedDataset(settings=DatasetConfig(folder_path="d", **settings), items=items, skipped=[], warnings=[])

    datasets = [dataset(["other"], is_reg=True), dataset(map(str, range(500)))]
    process = ProcessConfig(trigger_word="ohwx", datasets=[{"folder_path": "d"}], model={"name_or_path": "m"})
    names = [path.name for path in reference_paths(datasets, {"ohwx 321", "ohwx 7", "ohwx other"}, process)]
    assert (len(names), names[0]) == (MAX_REFERENCES, "321")
    assert not {"7", "other"} & set(names)
