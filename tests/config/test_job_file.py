import codecs
import json
import re

import pytest
import yaml

from lorapod.config.job_file import dump_job, load_job, parse_process, parse_yaml
from lorapod.config.samples import previews_of
from lorapod.core.errors import JobError
from lorapod.models import MODELS

MINIMAL = {"model": {"name_or_path": "m", "is_flux": True}, "datasets": [{"folder_path": "d"}]}
JOB = """\
job: extension
config:
  name: café
  process:
    - model: {name_or_path: m, arch: "flux:dev"}
      training_folder: out/[name]
      datasets:
        - folder_path: ${PHOTOS}/a
      train: {lr: 1e-4, optimizer_params: {weight_decay: 1e-2}}
meta: {name: "[name]", made: 2026-01-02}
"""


@pytest.mark.parametrize(
    "data",
    [JOB.encode(), codecs.BOM_UTF8 + JOB.replace("\n", "\r\n").encode(), JOB.encode("utf-16")],
    ids=str.split("a b c"),
)
def test_variables_names_and_exponents(tmp_path, monkeypatch, data):
    monkeypatch.setenv("PHOTOS", "/photos")
    (tmp_path / "j.yaml").write_bytes(data)
    job = load_job(tmp_path / "j.yaml")
    (process,) = job.processes
    assert (process.training_folder, process.datasets[0].folder_path) == ("out/café", "/photos/a")
    assert (process.train.lr, process.train.optimizer_params, process.model.arch) == (
        1e-4,
        {"weight_decay": 0.01},
        "flux:dev",
    )
    assert job.meta == {"name": "café", "made": "2026-01-02"}
    assert load_job(tmp_path / "j.yaml", "other").processes[0].training_folder == "out/other"


def test_aliases_and_merges_of_ordinary_size():
    assert parse_yaml("a: &a {b: 1, c: 2}\nd: [*a, {<<: *a, c: 3}]")["d"] == [{"b": 1, "c": 2}, {"b": 1, "c": 3}]


def test_jsonc(tmp_path):
    process = json.dumps(MINIMAL | {"trigger_word": "a // b"})
    (tmp_path / "j.jsonc").write_text(
        f'// note\n{{"job": "extension", /* x */ "config": {{"name": "n", "process": [{process}]}}}}'
    )
    assert load_job(tmp_path / "j.jsonc").processes[0].trigger_word == "a // b"


_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}x]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("# ${NOT_SET}\n", r"\$\{NOT_SET\}, which is not set"),
        ("a: [\nb", "not valid YAML: fix line 2"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "is not a job file"),
        ("job: extension\nconfig: {name: ../x}", "needs a config.name"),
        ("job: extension\nconfig: {name: x}", "needs config.process"),
        ("job: extract\nconfig: {name: x}", "only 'job: extension'"),
        ("job: extension\nconfig: {name: x, process: [{}]}", "datasets is missing"),
        (_BOMB, "too large"),
        ("- " * 5000, "cannot be parsed.*too deeply nested"),
        ("a: 1\nb: !!bool maybe", r"fix line 2 \(the value is not a valid bool"),
        ("a: !!int ''", "the value is not a valid int"),
        ("a: !!binary eA==", "!!binary is not supported"),
        ("a: !!timestamp [b]", "not valid YAML"),
        (r'a: "\UFFFFFFFF"', "too large a number"),
        (r'meta: {note: "\ud83d"}', "j.yaml, meta.note is not valid Unicode"),
        (f"job: 0x{'f' * 4000}\nconfig: {{name: x}}", 'has job "0xfff'),
    ],
    ids=range(17),
)
def test_a_bad_file_is_explained(tmp_path, text, says):
    (tmp_path / "j.yaml").write_text(text)
    with pytest.raises(JobError, match=says):
        load_job(tmp_path / "j.yaml")


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("j.yaml", "job:\xa0extension\nconfig:\n", "Line 1 has a no-break space"),
        ("j.yaml", "config:\n\tname: x", "Line 2 has a tab in its indentation"),
        ("j.yaml", "```yaml\njob: extension\n```", "Line 1 has a Markdown code fence"),
        ("j.yaml", 'a: 1\nb: "C:\\Users\\me"', "Line 2 has a Windows path"),
        ("j.json", '{"a": 1,\n"b": "C:\\Users\\me"}', "Line 2 has a Windows path"),
        ("j.json", '{\n"a": 1,\n}', "Line 2 has a comma after the last item"),
        ("j.jsonc", '/* one\ntwo */\n{"a": b}', r"fix line 3, column 7 \(Expecting value\)\.$"),
    ],
    ids=["no-break space", "tab", "fence", "path in YAML", "path in JSON", "comma", "after a comment"],
)
def test_a_common_syntax_mistake_is_named_with_its_line(tmp_path, name, text, says):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(JobError, match=says):
        load_job(tmp_path / name)


def test_a_file_in_a_windows_code_page_is_refused_with_the_fix(tmp_path):
    (tmp_path / "j.yaml").write_text(JOB, encoding="cp1252")
    with pytest.raises(JobError, match="is not UTF-8 text: save it as UTF-8"):
        load_job(tmp_path / "j.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "${HF_TOKEN}",
        "$",
        r"\$",
        "[name]",
        "1e-4",
        "123",
        "null",
        "no",
        "a: b\n# c",
        "'\"",
        "日本 😀\u2028",
        " x ",
        "*a",
    ],
)
def test_text_stays_text(tmp_path, monkeypatch, text):
    monkeypatch.setenv("HF_TOKEN", "the-secret")
    written = dump_job("1e3", MINIMAL | {"trigger_word": text}, {text: text})
    (tmp_path / "j.yaml").write_text(written)
    job = load_job(tmp_path / "j.yaml")
    assert (job.name, job.processes[0].trigger_word, job.meta) == ("1e3", text, {text: text})
    assert not re.search(r"\$", written)
    assert yaml.safe_load(written)["config"]["process"][0]["trigger_word"] == text


def previews(**sample):
    return previews_of(MODELS["wan21_1b"], parse_process(MINIMAL | {"trigger_word": "ohwx", "sample": sample}))


def test_prompt_flags():
    flags = "--w 100 --h 64 --n blurry, dark --d 7 --l 2.5 --s 3 --m -0.5 --frames 40 --fps 8 --ctrl_img /a b.png"
    (preview,) = previews(prompts=[f"[trigger] -- a well--known cat {flags}"])
    assert (preview.prompt, preview.negative) == ("ohwx -- a well--known cat", "blurry, dark")
    assert (preview.width, preview.height, preview.seed, preview.guidance, preview.steps) == (96, 64, 7, 2.5, 3)
    assert (preview.strength, preview.frames, preview.fps, str(preview.controls[0])) == (-0.5, 41, 8, "/a b.png")
    with pytest.raises(JobError, match="The width flag of preview prompt 1 must be a number"):
        previews(prompts=["a --w wide"])


def test_samples_win_over_prompts_and_items_over_the_section():
    found = previews(
        prompts=["no"], samples=[{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c", "seed": 0}], seed=5, walk_seed=True
    )
    assert [(preview.prompt, preview.seed) for preview in found] == [("a", 5), ("b", 6), ("c", 0)]
