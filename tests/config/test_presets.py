import pytest

from lorapod.config.checks import model_of
from lorapod.config.job_file import load_job, parse_process
from lorapod.config.presets import generation_defaults, load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.samples import previews_of
from lorapod.config.supported_keys import check_support
from lorapod.core.errors import JobError
from lorapod.models import MODELS
from tests.support import ROOT, intake
from tests.support.media import clip, photo, photos

# rank, steps, timesteps, EMA, guidance, preview steps
DEFAULTS = {
    "flux_dev": (16, 2000, "sigmoid", True, 4, 20),
    "flux_schnell": (16, 2000, "sigmoid", True, 1, 4),
    "wan21_1b": (32, 2000, "sigmoid", True, 5, 30),
    "wan21_14b": (32, 2000, "sigmoid", True, 5, 30),
    "wan22_14b": (32, 2000, "linear", False, 3.5, 25),
    "qwen_image": (16, 2000, "sigmoid", False, 3, 25),
    "qwen_image_edit": (16, 3000, "weighted", False, 3, 25),
    "qwen_image_edit_2509": (16, 3000, "weighted", False, 3, 25),
    "qwen_image_2512": (16, 2000, "weighted", False, 3, 25),
    "qwen_image_edit_2511": (16, 3000, "weighted", False, 3, 25),
    "zimage_turbo": (32, 3000, "weighted", False, 1, 8),
    "zimage": (32, 3000, "weighted", False, 4, 30),
    "krea2": (32, 2000, "linear", False, 5.5, 28),
    "wan22_14b_i2v": (32, 2000, "linear", False, 3.5, 25),
    "flux2_klein_4b": (32, 3000, "weighted", False, 4, 30),
    "flux2_klein_9b": (32, 3000, "weighted", False, 4, 30),
    "flux3_klein": (32, 2000, "shift", False, 3.5, 28),
    "qwen_image_21": (32, 2000, "shift", False, 1, 40),
}


def prepared(key="flux_dev", **params):
    return intake.prepared(MODELS[key], Params(**{"dataset_path": "data"} | params))


def previews(key="flux_dev", **params):
    return previews_of(MODELS[key], prepared(key, **params).process)


@pytest.mark.parametrize("key", MODELS)
def test_each_preset_is_a_job_file_with_the_learning_defaults(key):
    path = ROOT / "presets" / f"{key}.yaml"
    (process,) = load_job(path).processes
    train, sample, (dataset,) = process.train, process.sample, process.datasets
    assert (model_of(process).key, process.model.name_or_path) == (key, MODELS[key].repo)
    assert check_support(process, strict=True) == []
    found = (process.network.lora_rank, train.steps, train.timestep_type, train.ema_config.use_ema)
    assert (*found, sample.guidance_scale, sample.sample_steps) == DEFAULTS[key]
    assert (train.lr, train.optimizer, train.dtype, dataset.caption_dropout_rate) == (1e-4, "adamw", "bf16", 0.05)
    assert dataset.resolution == ([632] if key in ("wan21_1b", "wan21_14b", "wan22_14b_i2v") else [512, 768, 1024])
    assert not process.trigger_word
    assert not train.discards_captions
    assert bool(process.model.assistant_lora_path) == (key in ("flux_schnell", "zimage_turbo"))
    if key.startswith("wan"):
        assert (dataset.shrink_video_to_frames, dataset.fps) == (False, 16)
    planned = ("quantize", "qtype", "low_vram", "gradient_checkpointing", "layer_offloading", "compile")
    assert [word for word in planned if word in path.read_text()] == []


def test_params_beat_config_which_beats_the_preset_and_nothing_leaks():
    preset = load_preset(MODELS["flux_dev"])
    config = {
        "train": {"steps": 5, "lr": 0.5, "dtype": None},
        "network": {"rank": 2},
        "datasets": [{"flip_x": True}, {"folder_path": "second"}],
    }
    block = merge_params(preset, Params(steps=7, lora_rank=8, resolution=64, dataset_path="first", config=config))
    assert {"steps": 7, "lr": 0.5, "optimizer": "adamw", "dtype": "bf16"}.items() <= block["train"].items()
    assert block["network"] == {"type": "lora", "linear": 8}
    assert [
        (d["folder_path"], d["resolution"], d.get("flip_x"), d["caption_dropout_rate"]) for d in block["datasets"]
    ] == [
        ("first", [64], True, 0.05),
        ("second", [64], None, 0.05),
    ]
    assert preset == load_preset(MODELS["flux_dev"])
    assert config["train"]["steps"] == 5


@pytest.mark.parametrize(
    ("params", "rank", "alpha"), [({"lora_rank": 8}, 8, 8), ({"lora_alpha": 8}, 16, 8), ({}, 16, 16)]
)
def test_alpha_follows_the_rank_and_warns_when_it_differs(tmp_path, params, rank, alpha):
    photos(tmp_path / "data", size=(512, 512))
    job = prepared(**params)
    assert (job.block["network"]["linear"], job.block["network"]["linear_alpha"]) == (rank, alpha)
    assert ["differs from the rank" in warning for warning in job.warnings] == [True] * (rank != alpha)


def test_preview_prompts_come_from_the_trigger_word_and_the_captions(tmp_path):
    for n, caption in enumerate(["a [trigger] dog --w 64", "b", "c", "d"]):
        photo(tmp_path / "data" / f"{n}.png", caption=caption)
    found = [(p.prompt, p.width, p.seed) for p in previews(trigger_word="ohwx")]
    assert found == [("a ohwx dog --w 64", 768, 42), ("ohwx c", 768, 43)]
    assert previews(sample_prompts=[]) == []
    assert [p.prompt for p in previews(config={"sample": {"prompts": ["mine --w 64"]}})] == ["mine"]
    assert [(p.width, p.height) for p in previews(resolution=512)] == [(512, 512)] * 2


def test_a_job_with_no_captions_and_no_trigger_word_is_warned(tmp_path):
    photos(tmp_path / "data", captions=False)
    assert "no captions and no trigger_word" in prepared().warnings[-1]
    assert {p.prompt for p in previews(trigger_word="ohwx")} == {"ohwx"}


def test_wan_previews_stills_for_stills_and_clips_for_clips(tmp_path):
    photos(tmp_path / "data")
    assert {p.frames for p in previews("wan21_14b") + previews("wan21_14b", num_frames=9)} == {1}
    clip(tmp_path / "data" / "a.mp4")
    assert {(p.frames, p.fps) for p in previews("wan21_14b", num_frames=8)} == {(9, 16)}


def test_edit_previews_use_the_datasets_controls_unless_given_their_own(tmp_path):
    photos(tmp_path / "data", size=(200, 100))
    photos(tmp_path / "before")
    own = photo(tmp_path / "own.png", (100, 400))
    options = {"key": "qwen_image_edit", "control_path": "before"}
    found = previews(**options, sample_prompts=["a", {"prompt": "b", "ctrl_img": "own.png"}])
    assert [(p.controls, p.width, p.height) for p in found] == [
        ((tmp_path / "before" / "0.png",), 992, 496),
        ((own,), 352, 1408),
    ]
    with pytest.raises(JobError, match=r"sample_prompts\[0\].*nowhere.png does not exist"):
        previews(**options, sample_prompts=[{"prompt": "b", "ctrl_img": "nowhere.png"}])


@pytest.mark.parametrize("key", MODELS)
def test_a_preset_previews_each_save_and_keeps_its_full_size_for_generating(key):
    preset = load_preset(MODELS[key])
    assert preset["sample"]["sample_every"] == preset["save"]["save_every"]
    assert preset["train"]["steps"] % preset["save"]["save_every"] == 0
    width, height = (832, 480) if key in ("wan21_1b", "wan21_14b", "wan22_14b_i2v") else (1024, 1024)
    *_, guidance, steps = DEFAULTS[key]
    full_size = {"width": width, "height": height, "sample_steps": steps, "guidance_scale": guidance}
    assert generation_defaults(MODELS[key]) == full_size


@pytest.mark.parametrize(
    ("params", "intervals"),
    [
        ({"sample_every": 400}, (400, 400)),
        ({"config": {"sample": {"sample_every": "400"}}}, (400, 400)),
        ({"save_every": 200}, (200, 200)),
        ({"save_every": 50}, (50, 200)),
        ({"config": {"save": {"save_every": 200}}, "steps": 6000}, (200, 600)),
        ({"save_every": 5000}, (5000, 5000)),
        ({"save_every": 70, "config": {"sample": {"sample_every": 90}}}, (70, 90)),
        ({"config": {"sample": {"sample_every": 0}}}, (250, 0)),
        ({"config": {"save": {"save_every": 0}}}, (0, 250)),
    ],
)
def test_an_interval_that_a_request_leaves_out_follows_the_other(params, intervals):
    process = parse_process(merge_params(load_preset(MODELS["flux_dev"]), Params(**params)))
    assert (process.save.save_every, process.sample.sample_every) == intervals


def test_a_bad_interval_is_reported_under_its_own_name(tmp_path):
    photos(tmp_path / "data")
    with pytest.raises(JobError, match=r"sample\.sample_every") as raised:
        prepared(config={"sample": {"sample_every": "often"}})
    assert "save_every" not in str(raised.value)
