"""A job with several concepts is the same job on a remote worker."""

from pathlib import Path

import pytest

from lorapod.client.offers.draft import TrainingDraft
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from tests.client.test_upload import _unpack_in_this_process, offered, sent_whole  # noqa: F401 (a fixture)
from tests.sources.test_web import server  # noqa: F401 (a fixture)
from tests.support.media import photos


@pytest.mark.parametrize("may_inline", [True, False])
def test_each_concept_keeps_its_words_and_its_repeats(may_inline):
    for number, name in enumerate(("anna", "bob", "people", "masks")):
        photos(Path(name), first=2 * number, captions=False)
    datasets = [
        {"path": "anna", "trigger_word": "ann4", "repeats": 2},
        {"path": "bob", "trigger_word": "b0b", "default_caption": "a man", "mask_path": "masks"},
        {"path": "people", "is_reg": True},
    ]
    _, there = sent_whole(dataset_path=None, datasets=datasets, default_caption="a photo", may_inline=may_inline)
    assert [(each.trigger_word, each.default_caption, each.num_repeats) for each in there.process.datasets] == [
        ("ann4", "a photo", 2),
        ("b0b", "a man", 1),
        (None, "", 1),
    ]


def test_a_link_beside_a_folder_is_fetched_here_and_sent_along(server):  # noqa: F811
    photos(Path("data"))
    _, there = sent_whole(datasets=[{"path": f"{server.url}/people.zip", "is_reg": True}])
    assert [len(dataset.items) for dataset in there.datasets] == [2, 3]
    assert len(server.seen) == 1


def test_remote_sources_alone_are_left_for_the_worker():
    datasets = [{"path": "s3://bucket/anna", "trigger_word": "ann4"}, {"path": "/runpod-volume/people", "is_reg": True}]
    _, offer = offered(dataset_path=None, datasets=datasets)
    assert (offer.sent["params"]["datasets"], offer.files) == (datasets, {})


def test_what_a_worker_would_not_train_is_refused():
    photos(Path("data"))
    with pytest.raises(JobError, match="people is a path that only a worker can read"):
        offered(datasets=["/runpod-volume/people"])
    with pytest.raises(JobError, match="LORAPOD_PARAM_DATASETS is set on the worker"):
        TrainingDraft(Settings.from_env(), {"params": {"dataset_path": "data"}}, None, {"datasets": "ours"})
