"""Image-to-video: the start clip in training and in previews, and what a job needs for it."""

from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

from lorapod.config.request import Params
from lorapod.core.errors import JobError
from lorapod.data.media.start_picture import read_first_frame
from lorapod.models import MODELS
from lorapod.models.choice import proposals
from lorapod.report.model_card import model_card
from lorapod.report.sample_grid import grid_of
from lorapod.report.summary import TrainingSummary
from lorapod.worker.backends.upstream_dataset import export_datasets
from tests.support import intake
from tests.support.families import reference_for
from tests.support.media import moving_clips, photo, photos

KEY = "wan22_14b_i2v"


def prepared(key=KEY, **params):
    return intake.prepared(MODELS[key], Params(**{"dataset_path": "data", "num_frames": 5} | params))


def stock_condition(pipeline, picture, frames):
    """Return the stock pipeline's encoded start clip, without its mask."""
    pixels = pipeline.video_processor.preprocess(picture)
    with torch.no_grad():
        _, condition = pipeline.prepare_latents(pixels, 1, 16, picture.height, picture.width, frames, torch.float32)
    return condition[:, 4:]


def test_the_start_clip_has_its_clips_crop_and_flip_and_adds_no_tokens(load, tiny):
    folder = moving_clips(Path("data"), count=1, frames=9, size=(100, 60))
    parts = load(KEY, dataset_path=str(folder), num_frames=9, dataset={"flip_x": True})
    pipeline = reference_for(MODELS[KEY]).load_pipeline(tiny(KEY))
    indexes = {parts.batches.sampler.at(index)[0].target.flip: index for index in range(4)}
    assert len(indexes) == 2
    for index in indexes.values():
        first_frame = parts.batches.sampler.at(index)[0].target.read()[0]
        batch = parts.batches.at(index)
        (start,) = batch.conditioning.controls
        torch.testing.assert_close(start, stock_condition(pipeline, first_frame, 9))
        tokens = MODELS[KEY].spec.latent.tokens(first_frame.size, 9)
        assert parts.denoiser.image_tokens(batch.latents, batch.conditioning) == tokens


def test_each_expert_trains_on_its_side_of_the_boundary(load):
    parts = load(KEY, steps=200)
    levels = {"high_noise": [], "low_noise": []}
    for batch in map(parts.batches.at, range(200)):
        levels[batch.expert.name].append(batch.levels.item())
    assert 0.875 < max(levels["low_noise"]) <= 0.9 < min(levels["high_noise"])


def test_previews_start_from_the_clips_or_from_the_users_picture():
    moving_clips(Path("data"), size=(96, 48))
    samples = prepared().process.sample.items
    assert [Path(sample.ctrl_img_1).name for sample in samples] == ["0.mp4", "1.mp4"]
    assert all(sample.width / sample.height == pytest.approx(2, rel=0.05) for sample in samples)

    picture = str(photo(Path("start.png").absolute(), (48, 96)))
    own, borrowed = prepared(sample_prompts=[{"prompt": "a", "ctrl_img": picture}, "b"]).process.sample.items
    assert (own.control_files, Path(borrowed.ctrl_img_1).name) == ([picture], "1.mp4")
    assert own.width / own.height == pytest.approx(0.5, rel=0.05)
    with pytest.raises(JobError, match="exactly one ctrl_img"):
        prepared(sample_prompts=[{"prompt": "a", "ctrl_img": picture, "ctrl_img_2": picture}])


def test_a_users_start_picture_is_cropped_to_the_preview_and_a_damaged_one_is_left_out(load, tiny):
    picture = photo(Path("start.png").absolute(), (100, 60))
    Path("damaged.png").write_bytes(picture.read_bytes()[:200])
    prompts = [{"prompt": "a", "ctrl_img": name, "width": 48, "height": 64} for name in ("start.png", "damaged.png")]
    parts = load(KEY, sample_prompts=prompts)
    given = []
    transformer = parts.denoiser.transformers[MODELS[KEY].experts[0]]
    transformer.patch_embedding.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    parts.previewer.generate(0, lambda: False)

    cropped = ImageOps.fit(Image.open(picture), (48, 64), Image.Resampling.BICUBIC)
    pipeline = reference_for(MODELS[KEY]).load_pipeline(tiny(KEY))
    torch.testing.assert_close(given[0][:, 20:], stock_condition(pipeline, cropped, 5))
    assert [index for _, index, _ in parts.job.outputs.samples()] == [0]


def test_stills_are_not_trained():
    photos(Path("data"))
    with pytest.raises(JobError, match=r"nothing to train on: .* cannot train on still images: give it clips"):
        prepared()
    moving_clips(Path("data/clips"))
    job = prepared()
    assert [item.name for item in job.datasets[0].items] == ["clips/0.mp4", "clips/1.mp4"]
    assert any(warning.startswith("Left out 0.png, 1.png") for warning in job.warnings)
    for frames in (1, 3):
        with pytest.raises(JobError, match=f"num_frames is {frames}, but .* cannot train on still images"):
            prepared(num_frames=frames)


def test_an_edit_models_rules_do_not_apply():
    moving_clips(Path("data"))
    assert prepared(caption="missing").will_caption
    with pytest.raises(JobError, match="takes no control images"):
        prepared(control_path="data")
    assert proposals("video")[-1].key == KEY


def test_do_i2v_warns_only_where_it_is_not_true():
    moving_clips(Path("data"))
    for value in (True, False):
        assert prepared(config={"datasets": [{"do_i2v": value}]}).model.key == KEY
    warnings = prepared("wan22_14b", num_frames=5, config={"datasets": [{"do_i2v": True}]}).warnings
    assert warnings[0].endswith(f"choose {KEY}.")


def test_upstream_gets_a_clips_first_frame_as_a_picture():
    clip = moving_clips(Path("data")) / "0.mp4"
    job = prepared()
    export_datasets(job.datasets, job.block, Path("exported"))
    with Image.open(job.block["sample"]["samples"][0]["ctrl_img_1"]) as exported:
        assert exported.tobytes() == read_first_frame(clip).tobytes()


def test_the_card_names_the_task_and_the_report_shows_the_start_pictures(run):
    done = run(KEY, steps=2, sample_prompts=["a cat"])
    trained = TrainingSummary.in_folder(MODELS[KEY], done.job.process, done.outputs)
    assert b"pipeline_tag: image-to-video" in model_card(trained)
    (row,) = grid_of(trained, done.outputs.folder).rows
    assert [frame.size for picture in row.inputs for frame in picture.read()] == [(64, 64)]
