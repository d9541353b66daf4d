"""A job whose one source has several subsets."""

from pathlib import Path

from tests.support.layouts import write

TOML = """
[[datasets]]
[[datasets.subsets]]
image_dir = "img"
num_repeats = 3
[[datasets.subsets]]
image_dir = "people"
is_reg = true
"""


def test_it_resumes_until_its_toml_changes(jobs, folder):
    write("img/a.png", "people/b.png", texts={"set.toml": TOML}, root="kohya")
    source = {"dataset_path": "kohya/set.toml"}
    jobs.unfinished(folder, **source)
    result = jobs(folder, **source)
    assert (result["status"], result["resumed_from_step"], result["dataset"]["count"]) == ("success", 4, 2)

    Path("kohya/set.toml").write_text(TOML.replace("3", "4"))
    assert "The settings in a dataset's .toml" in jobs(folder, steps=8, **source)["error"]


def test_an_automatic_caption_gets_the_tomls_prefix(jobs, folder, monkeypatch):
    async def write_captions(wordings, *_):
        return dict.fromkeys(wordings, "a dog")

    monkeypatch.setattr("lorapod.worker.train.captions.write_captions", write_captions)
    toml = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img'\ncaption_prefix = 'photo,'"
    write("img/a.png", texts={"set.toml": toml}, root="kohya")

    result = jobs(folder, dataset_path="kohya", caption="missing")

    assert "photo, a dog" in Path(result["report"]["path"]).read_text()
