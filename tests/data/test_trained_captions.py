"""The captions that the text encoder gets: each concept's trigger word, kept parts, and long captions."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer

from lorapod.config.request import Params
from lorapod.config.samples import previews_of
from lorapod.config.schema import DatasetConfig
from lorapod.config.trigger import caption_variants, with_trigger
from lorapod.data.captions.trained_captions import class_variants, final_caption, trained_variants
from lorapod.models import MODELS
from lorapod.run_state.job_settings import parse_settings, settings_to_store
from tests.support.intake import error_of, inspect, prepared
from tests.support.media import photo, photos

FLUX = MODELS["flux_dev"]
PROSE = "A young woman with shoulder-length auburn hair stands in a sunlit kitchen, and holds a ceramic mug. "
TAGS = "1girl, solo, long_hair, looking_at_viewer, blush, thighhighs, serafuku, twintails, cherry_blossoms, "


def concepts(**params):
    datasets = [{"trigger_word": "cat1"}, {}, {"trigger_word": ""}, {"is_reg": True}]
    for number, dataset in enumerate(datasets):
        dataset["folder_path"] = str(photos(Path(f"set{number}"), count=1, first=number))
    return prepared(FLUX, Params(config={"datasets": datasets, **params.pop("config", {})}, **params))


def test_each_dataset_is_trained_and_previewed_with_its_own_trigger_word():
    job = concepts(trigger_word="ohwx")

    captions = [trained_variants(FLUX, job.process, dataset, dataset.items[0]) for dataset in job.datasets]
    previews = previews_of(FLUX, job.process)

    assert captions == [[f"{word}picture number 0"] for word in ("cat1 ", "ohwx ", "", "")]
    assert [(preview.prompt, preview.shows_subject) for preview in previews[:2]] == [
        ("cat1 picture number 0", True),
        ("ohwx picture number 0", True),
    ]


def test_a_dataset_s_trigger_word_is_enough_for_prompts_preservation_and_the_stored_settings():
    train = {"diff_output_preservation": True, "diff_output_preservation_class": "cat"}
    job = concepts(sample_prompts=["[trigger] asleep"], config={"train": train})
    stored = settings_to_store(FLUX, job.process, has_pairs=False, has_own_prompts=True, uses_builtin_trainer=True)

    preserved = [class_variants(FLUX, job.process, dataset, dataset.items[0]) for dataset in job.datasets]

    assert previews_of(FLUX, job.process)[0].prompt == "cat1 asleep"
    assert preserved == [["cat picture number 0"], [], [], []]
    assert parse_settings(stored).process.trigger_words == ["cat1"]


def test_a_regularisation_dataset_with_a_trigger_word_is_refused():
    datasets = [{"folder_path": "a"}, {"folder_path": "b", "is_reg": True, "trigger_word": "ohwx"}]

    assert "remove its trigger_word" in error_of(code="invalid_request", config={"datasets": datasets})


def test_kept_parts_are_neither_shuffled_nor_dropped():
    dataset = DatasetConfig(folder_path="d", keep_tokens=2, shuffle_tokens=True, token_dropout_rate=0.5)

    variants = caption_variants("t, red, a, b, c, d", "t", dataset)

    assert all(variant.startswith("t, red") for variant in variants)
    assert len(set(variants)) > 2


@pytest.mark.parametrize(
    ("caption", "text"),
    [
        ("a cat, sks", "a cat, sks"),
        ("a big cat, sks", "sks a big cat, sks"),
        ("a big cat, [trigger]", "sks a big cat, sks"),
        ("sks, a big cat, [trigger]", "sks, a big cat, sks"),
        ("一只大猫sks", "sks 一只大猫sks"),
    ],
)
def test_a_trigger_word_that_might_be_cut_off_is_also_put_in_front(caption, text):
    assert with_trigger(caption, "sks", max_tokens=10) == text


@pytest.mark.parametrize("text", [PROSE, TAGS, "a man in a hat on a boat, "], ids=["prose", "tags", "short words"])
def test_a_caption_that_t5_cuts_gets_a_warning_and_keeps_its_trigger_word(text, t5_vocabulary):
    tokenizer = Tokenizer.from_file(str(t5_vocabulary))
    fitting = 512 // len(tokenizer.encode(text.strip(), add_special_tokens=False).ids)
    photo(Path("photos/long.png"), caption=text * (fitting + 1) + "ohwx")
    photo(Path("photos/short.png"), which=1, caption=text * (fitting // 2))

    job = prepared(FLUX, Params(dataset_path="photos", trigger_word="ohwx", resolution=64))
    caption = final_caption(FLUX, job.process, job.datasets[0], job.datasets[0].items[0])

    (warning,) = job.report["warnings"]
    assert "first 512 tokens" in warning
    assert warning.endswith(": long.png.")
    assert "ohwx" in tokenizer.decode(tokenizer.encode(caption).ids[:511])


def test_an_instruction_that_is_read_with_its_picture_is_never_cut():
    photo(Path("pairs/after/a.png"), caption=PROSE * 60)
    photo(Path("pairs/before/a.png"), which=1)

    def warnings(key):
        return inspect(key, dataset_path="pairs", resolution=64)["dataset"]["warnings"]

    assert warnings("qwen_image_edit_2509") == []
    assert "512 tokens" in warnings("flux2_klein_4b")[0]
