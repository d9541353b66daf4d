import ast
import json
from pathlib import Path

import pytest
from PIL import Image

from lorapod.formats import events
from lorapod.models import MODELS
from lorapod.report.model_card import may_replace, model_card
from lorapod.report.summary import TrainingSummary
from tests.support import FORMAT_1
from tests.support.licences import LICENCES
from tests.support.media import moving_clips, photo, photos
from tests.support.pages import MARKUP, read_card, texts
from tests.support.scores import script_likeness
from tests.support.stock import first_call
from tests.trainer.conftest import make_job, run  # noqa: F401


def test_the_front_matter_is_what_the_hub_reads(trained_job):
    job = trained_job(trigger_word="ohwx", sample_prompts=["[trigger] in snow", "a dog"])
    job.write_previews(steps=[0, 2, 4])
    data, body = read_card(model_card(job.trained))
    assert {"lora", "text-to-image"} <= set(data.pop("tags"))
    assert data == {
        "base_model": "black-forest-labs/FLUX.1-dev",
        "base_model_relation": "adapter",
        "license": "other",
        "license_name": "flux-1-dev-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md",
        "library_name": "diffusers",
        "pipeline_tag": "text-to-image",
        "instance_prompt": "ohwx",
        "widget": [
            {"text": "ohwx in snow", "output": {"url": "samples/1__000000004_0.jpg"}},
            {"text": "a dog", "output": {"url": "samples/1__000000004_1.jpg"}},
        ],
    }
    assert body.find("gallery") is not None


@pytest.mark.parametrize(
    ("model_path", "base"),
    [
        (None, "Wan-AI/Wan2.2-T2V-A14B-Diffusers"),
        ("me/tuned", "me/tuned"),
        ("my/folder", MODELS["wan22_14b"].mirrors[0]),
    ],
)
def test_the_base_model_is_a_hub_repo_and_the_base_models_previews_are_no_gallery(trained_job, model_path, base):
    Path("my/folder").mkdir(parents=True)
    job = trained_job("wan22_14b", model_path=model_path)
    job.write_previews(steps=[0])
    data, body = read_card(model_card(job.trained))
    assert (data["base_model"], data["license"], data["pipeline_tag"]) == (base, "apache-2.0", "text-to-video")
    assert (data.keys() & {"widget", "instance_prompt"}, body.find("gallery")) == (set(), None)
    assert (model_path or base) in texts(body, "p")[0]
    nodes = json.loads(texts(body, "pre")[1])
    assert {name: node["inputs"]["lora_name"] for name, node in nodes.items()} == {
        f"{expert}_lora": f"n_{expert}.safetensors" for expert in ("high_noise", "low_noise")
    }


@pytest.mark.parametrize("text", [MARKUP, '`a`` "\\\n---\nb: [c](d)\n```\n# é 猫\u2028"""', "1e3"])
def test_a_users_text_stays_text(trained_job, text):
    job = trained_job(trigger_word=text, sample_prompts=[text])
    job.write_previews(steps=[4])
    card = model_card(job.trained)
    data, body = read_card(card)
    assert data["instance_prompt"] == data["widget"][0]["text"] == text
    assert b'instance_prompt: "' in card
    assert " ".join(text.split()) in texts(body, "p/code")
    assert ({"script", "img"} & {element.tag for element in body.iter()}, texts(body, "h1")) == (set(), ["n"])
    code = ast.parse(body.find("pre/code").text)
    assert [node.value.value for node in ast.walk(code) if getattr(node, "arg", "") == "prompt"] == [text]


@pytest.mark.parametrize("job", ["finished", "half"])
def test_a_card_of_format_1_may_be_replaced_until_it_is_edited(job):
    card = (FORMAT_1 / "worker/store" / job / "README.md").read_bytes()

    assert may_replace(card)
    assert not may_replace(card.replace(b"A LoRA", b"My LoRA"))


@pytest.mark.parametrize(("dataset", "task"), [("photos", "text-to-image"), ("pairs", "image-to-image")])
def test_the_dataset_decides_the_task_of_a_model_that_generates_and_edits(trained_job, dataset, task):
    photos(Path("pairs/after"))
    photos(Path("pairs/before"), first=2, captions=False)
    job = trained_job("flux2_klein_4b", dataset_path=dataset, sample_prompts=[])
    data, body = read_card(model_card(job.trained))
    assert data["pipeline_tag"] == task
    assert [tag for tag in data["tags"] if "-to-" in tag] == [task]
    assert ("load_image" in body.find("pre/code").text) == (dataset == "pairs")


@pytest.mark.parametrize("key", MODELS)
def test_the_card_has_the_models_licence_and_task(trained_job, key):
    model, licence = MODELS[key], LICENCES[key]
    params = {}
    task = f"text-to-{model.kind}"
    if model.needs_controls:
        params = {"control_path": str(photos(Path("before"), first=2, captions=False))}
        task = "image-to-image"
    if model.starts_from_picture:
        params = {"dataset_path": str(moving_clips(Path("clips"))), "num_frames": 5}
        task = "image-to-video"

    data, body = read_card(model_card(trained_job(key, **params).trained))

    assert (data.get("license_name", data["license"]), data["pipeline_tag"]) == (licence.on_the_hub, task)
    assert licence.name in texts(body, "p")[-1]
    assert licence.words in texts(body, "p")[-1]


@pytest.mark.long_but("qwen_image")
@pytest.mark.parametrize(
    "key", ["flux_dev", "wan22_14b", "qwen_image", "qwen_image_edit_2509", "wan22_14b_i2v", "flux2_klein_4b"]
)
def test_the_diffusers_snippet_runs(run, tiny, monkeypatch, key):  # noqa: F811
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus

    model, sample = MODELS[key], {"width": 48, "height": 32, "num_frames": 5 if key.startswith("wan22") else 1}
    done = run(key, name="n", steps=2, trigger_word="ohwx", sample=sample, sample_prompts=["[trigger]"])
    _, body = read_card(model_card(TrainingSummary.in_folder(model, done.job.process, done.outputs)))
    monkeypatch.chdir(done.outputs.folder)
    for number in range(model.max_controls + model.starts_from_picture):
        photo(Path(f"input_{number + 1}.png"))
    for size in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):  # or it would enlarge each control to a megapixel
        monkeypatch.setattr(pipeline_qwenimage_edit_plus, size, 64 * 64)
    exec(body.find("pre/code").text.replace('"cuda"', '"cpu"'), names := {})
    (output,) = map(Image.open, Path().glob("output.*"))
    assert (output.size, getattr(output, "n_frames", 1)) == ((48, 32), sample["num_frames"])
    assert_loaded(names["pipe"], model)


@pytest.mark.parametrize("key", ["flux3_klein", "qwen_image_21"])
def test_the_snippet_gives_a_control_the_size_that_it_was_trained_at(run, monkeypatch, key):  # noqa: F811
    done = run(key, controls=1, name="n", steps=1, sample={"width": 96, "height": 64}, sample_prompts=["redraw"])
    _, body = read_card(model_card(TrainingSummary.in_folder(MODELS[key], done.job.process, done.outputs)))
    monkeypatch.chdir(done.outputs.folder)
    photo(Path("input_1.png"), (300, 400))
    loading, generating = body.find("pre/code").text.replace('"cuda"', '"cpu"').split("image = pipe(")
    exec(loading, names := {})
    _, given = first_call({key: names["pipe"].transformer}, lambda: exec(f"image = pipe({generating}", names))
    tokens = sum(
        value.shape[1] for name, value in given.items() if name in ("hidden_states", "image_cond_hidden_states")
    )
    (preview,) = done.job.previews
    assert tokens == 2 * MODELS[key].spec.latent.tokens((preview.width, preview.height))


def test_the_snippet_takes_only_the_transformer_from_a_folder_with_no_more(run, tiny, monkeypatch):  # noqa: F811
    Path("tuned").mkdir()
    Path("tuned/transformer").symlink_to(tiny("flux_dev") / "transformer")
    model = {"extras_name_or_path": str(tiny("flux_dev"))}
    done = run(name="n", steps=1, model_path=str(Path("tuned").absolute()), model=model)
    _, body = read_card(model_card(TrainingSummary.in_folder(done.job.model, done.job.process, done.outputs)))
    monkeypatch.chdir(done.outputs.folder)
    code = body.find("pre/code").text.replace(done.job.model.repo, str(tiny("flux_dev")))
    exec(code.replace('"cuda"', '"cpu"'), names := {})
    assert names["pipe"].transformer is names["transformer"]
    assert_loaded(names["pipe"], done.job.model)


def test_a_trainer_that_ran_by_itself_names_each_experts_best_checkpoint(run, monkeypatch):  # noqa: F811
    script_likeness(monkeypatch, [0.3, 0, 0.7, 0, 0.5])
    options = {"dataset_path": str(photos(Path("more"), 4)), "validation": {"every": 2}, "learning_rate": 0.01}
    options |= {"sample_prompts": ["a cat"], "sample_every": 2}
    done = run("wan22_14b", name="n", train={"switch_boundary_every": 1}, **options)
    saved = [event for event in done.events if isinstance(event, events.Saved)][-1]
    trained = TrainingSummary.in_folder(done.job.model, done.job.process, done.outputs)
    assert [lora.file for lora in trained.best_loras] == [
        done.outputs.best_lora(e, saved).name for e in done.job.model.experts
    ]
    assert trained.loras != trained.last_loras


def assert_loaded(pipeline, model):
    assert [len(getattr(pipeline, expert.component).peft_config) for expert in model.experts] == [1] * len(
        model.experts
    )
