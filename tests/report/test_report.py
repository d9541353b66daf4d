import dataclasses
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.formats.metrics import Evaluation, TrainingHistory, read_metrics
from lorapod.models import MODELS
from lorapod.report import tables, thumbnails
from lorapod.report.charts import charts_of
from lorapod.report.summary import LoraFile, TrainingSummary
from lorapod_trainer.data.examples import examples_of
from lorapod_trainer.families import family_of
from tests.support.media import clip, photo, photos
from tests.support.pages import MARKUP, parsed, pictures, section, texts


def difference(shown, trained):
    return np.abs(np.asarray(shown, float) - np.asarray(trained.resize(shown.size), float)).mean()


@pytest.mark.parametrize("key", ["qwen_image_edit", "qwen_image_edit_2509"])
def test_the_dataset_is_shown_as_the_trainer_gets_it(trained_job, key):
    size = (150, 64)  # which its bucket crops
    photo(Path("data/a.png"), size, 0, "make [trigger] smile")
    photo(Path("before/a.png"), (128, 128), 1)
    photo(Path("masks/a.png"), size, 2)
    job = trained_job(key, dataset_path="data", control_path="before", mask_path="masks", trigger_word="ohwx")
    family = object.__new__(family_of(job.prepared.model))  # with no weights
    family.model, family.options = job.prepared.model, job.prepared.process.model.model_kwargs
    (example,) = examples_of(job.prepared, family)
    dataset = section(job.report(), "dataset")
    target, control, mask = pictures(dataset)
    assert target.size == example.target.size
    for picture, view in ((target, example.target), (control, example.controls[0]), (mask, example.mask)):
        assert picture.width / picture.height == view.size[0] / view.size[1]
        assert difference(picture, view.read()[0]) < 8
    assert difference(target, Image.open("data/a.png")) > 16
    assert texts(dataset, ".//p[@class='caption']") == [example.prompts[0].text] == ["make ohwx smile"]


def test_clips_show_their_first_frame_and_previews_keep_moving(trained_job):
    clip(Path("data/a.mp4"), frames=9, grey=lambda index: 200 - 20 * index)
    job = trained_job("wan21_1b", dataset_path="data", num_frames=5, sample_prompts=["a cat"])
    job.write_previews(steps=[0], frames=33)
    page = job.report()
    assert texts(section(page, "dataset"), ".//span[@class='tag']") == ["5 frames"]
    assert np.mean(pictures(section(page, "dataset"))[0]) == pytest.approx(200, abs=3)
    (preview,) = pictures(section(page, "previews"))
    durations = [(preview.seek(n), preview.load(), preview.info["duration"])[2] for n in range(preview.n_frames)]
    assert (len(durations), sum(durations)) == (11, 33 * 60)


def test_markup_stays_text(trained_job):
    photo(Path("data/<b>.png"), caption=MARKUP)
    job = trained_job(dataset_path="data", trigger_word="<i>", sample_prompts=[MARKUP])
    job.write_previews(steps=[0, 4])
    page = parsed(job.report(warnings=[MARKUP]))
    assert {"script", "b", "i"}.isdisjoint(element.tag for element in page.iter())
    assert texts(page, ".//p[@class='caption']") == [f"<i> {MARKUP}"]
    assert texts(page, ".//div[@class='prompt']") == texts(page, ".//section[@id='warnings']//li") == [MARKUP]


def test_thousands_of_items_and_hundreds_of_previews_are_thinned(trained_job):
    job = trained_job(trigger_word="ohwx", sample_prompts=[f"prompt {n}" for n in range(12)])
    (dataset,) = job.prepared.datasets
    many = [dataclasses.replace(dataset.items[0], name=f"{n}.png", held_out=n == 77) for n in range(5000)]
    settings = dataset.settings.model_copy(update={"is_reg": True})
    job.prepared.datasets[:] = [
        dataclasses.replace(dataset, items=many),
        dataclasses.replace(dataset, settings=settings),
    ]
    job.write_previews(steps=range(20))
    job.last_loras, job.loras = job.loras, [LoraFile(file="best.safetensors", step=1)]
    page = job.report()
    tiles, previews = section(page, "dataset"), section(page, "previews")
    assert (len(pictures(tiles)), texts(tiles, "p")[0][:17]) == (60, "60 of 5,002 items")
    assert texts(tiles, ".//span[@class='tag']") == ["held out", "regularisation", "regularisation"]
    assert [caption.startswith("ohwx") for caption in texts(tiles, ".//p[@class='caption']")][-3:] == [1, 0, 0]
    labels = texts(previews, ".//figcaption")
    assert (len(labels), labels[:2], labels[8]) == (90, ["Base model", "Best: step 1"], "Step 19")
    assert texts(previews, "p") == ["150 more previews are in samples/."]
    reds = [picture.getpixel((0, 0))[0] for picture in pictures(previews)[:9]]
    assert reds == pytest.approx([10 * int(label.split()[-1]) if n else 0 for n, label in enumerate(labels[:9])], abs=3)


def test_pictures_over_the_limits_are_left_out_and_counted(trained_job, monkeypatch):
    job = trained_job(dataset_path=str(photos(Path("data"), 4)), sample_prompts=["a cat"])
    job.write_previews(steps=[0, 4])
    late = parsed(job.report(seconds=0))
    assert pictures(late) == []
    assert texts(late, ".//header/p")[-1].startswith("Pictures that are not shown: 6.")
    assert len(texts(late, ".//p[@class='caption']")) == 4
    monkeypatch.setattr(thumbnails, "MAX_BYTES", 2500)
    small = job.report()
    assert (len(pictures(section(small, "previews"))), pictures(section(small, "dataset"))) == (2, [])


def test_a_decoder_that_hangs_is_not_waited_for():
    gate, ended = threading.Event(), threading.Event()
    stuck = thumbnails.Thumbnail(lambda: (gate.wait(60), ended.set()), 8)
    assert (thumbnails.render_all([stuck], 0.05), ended.is_set()) == (1, False)
    gate.set()


def test_each_expert_has_its_curve_and_its_best_step_and_steps_are_averaged():
    def losses(step):
        return {"high_noise": 1 + abs(step - 200), "low_noise": 1 + abs(step - 800)}

    evaluations = [Evaluation(kind="validation", step=step, losses=losses(step)) for step in range(0, 1101, 100)]
    history = TrainingHistory(losses=[step % 2 + (step > 500) for step in range(1, 1101)], evaluations=evaluations)
    curves = read_metrics(history.dump_metrics() + b'{"step": 5, "loss": NaN}\n')
    loras = [LoraFile(file="h", expert="high_noise", step=200), LoraFile(file="l", expert="low_noise", step=800)]
    high, low, training = charts_of(curves, loras, 1000, marks_best=True)  # the last hundred steps were never saved
    assert (high.title, high.best_steps, low.best_steps) == ("Validation loss, high noise", {200: 20}, {800: 80})
    assert [max(chart.points, key=lambda point: point[1])[0] for chart in (high, low)] == [20, 80]
    assert (len(training.points), len({y for _, y in training.points})) == (100, 2)
    assert {text: y for y, text in training.y_labels}["1.0"] == 50


@pytest.mark.parametrize("curve", [[(1, 0.0)], [(0, 2.0), (1, 2.0)], [(0, 1e-12), (1, 1e30)]])
def test_flat_and_wild_curves_stay_inside_their_chart(curve):
    (chart,) = charts_of({"loss": curve}, [], 1, marks_best=False)
    assert all(0 < y < 100 for _, y in chart.points)
    assert len({text for _, text in chart.y_labels}) == len(chart.y_labels) >= 2


def test_the_settings_give_the_validation_interval_that_held():
    model = MODELS["wan22_14b"]
    process = parse_process(load_preset(model) | {"validation": {"every": 1}})
    trained = TrainingSummary(name="n", model=model, process=process, steps=1, loras=[], previews=[])
    assert tables.settings(trained)["Validation"].startswith(f"every {2 * process.train.switch_boundary_every} steps,")


def test_the_first_previews_of_a_job_with_a_starting_lora_are_not_called_the_base_model(trained_job):
    job = trained_job(from_lora="old.safetensors")
    job.write_previews(steps=(0, 4))
    assert texts(section(job.report(), "previews"), ".//figcaption")[:2] == ["Starting LoRA", "Step 4"]
