"""A typed value means what was typed, or is refused, wherever it was typed."""

import json
import re
from pathlib import Path
from typing import get_args

import pytest
import yaml
from pydantic import BaseModel

from lorapod.client.home import parse_env_file
from lorapod.client.pod_options import RunPodOptions, parse_options
from lorapod.client.request_file import load_request
from lorapod.config.generate_request import GenerateRequest, parse_generate_request
from lorapod.config.job_file import dump_job, load_job, parse_process, parse_yaml
from lorapod.config.request import Request, parse_request
from lorapod.config.samples import apply_flags
from lorapod.config.schema import ProcessConfig, SampleItem
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.core.typed_values import typed_number

WORDS = ["no", "on", "Yes", "007", "0500", "1.10", "2.000", "1e5", "1:30", "0x10", "1_000", "2026-01-02", ".inf"]
MINIMAL = {"model": {"name_or_path": "m", "is_flux": True}, "datasets": [{"folder_path": "d"}]}


def saved(text, name="r.yaml"):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def params_of(text, name="r.yaml"):
    return parse_request(load_request(saved(text, name)), {}).params


def job_with(name, more=""):
    process = "    - model: {name_or_path: m, is_flux: true}\n      datasets: [{folder_path: d}]\n"
    return load_job(saved(f"job: extension\nconfig:\n  name: {name}\n  process:\n{process}      {more}\n"))


@pytest.mark.parametrize("word", [*WORDS, "[trigger]"])
def test_text_stays_text(word):
    keys = "".join(f"  {key}: {word}\n" for key in ("trigger_word", "default_caption", "dataset_path"))
    params = params_of(f"params:\n{keys}  sample_prompts:\n    - {word}\n")
    assert [params.trigger_word, params.default_caption, params.dataset_path] == [word] * 3
    assert params.sample_prompts[0].prompt == word
    assert job_with("n", f"trigger_word: {word}").processes[0].trigger_word == word


def test_names_and_variables_stay_text():
    assert [job_with(name).name for name in ("007", "1.10", "no")] == ["007", "1.10", "no"]
    assert params_of('{"params": {"name": 1.10}}', "r.json").name == "1.10"
    assert parse_options(parse_yaml("env: {A: 010, B: true}")).env == {"A": "010", "B": "true"}


def test_the_words_for_not_set_keep_their_meaning():
    (process,) = job_with("n", "trigger_word: null\n      sample: {neg: False, walk_seed: yes}").processes
    assert (process.trigger_word, process.sample.neg, process.sample.walk_seed) == ("", "", True)


@pytest.mark.parametrize(
    ("text", "steps"), [("0500", 500), ("089", 89), ("1_000", 1000), ("2000.0", 2000), ("2e3", 2000), ("2.0", 2)]
)
def test_numbers_are_decimal(text, steps):
    assert params_of(f"params: {{steps: {text}}}").steps == steps
    assert parse_request({"params": {"steps": text}}, {}).params.steps == steps
    assert parse_request({}, {"steps": text}).params.steps == steps


def test_a_fraction_may_have_three_decimals():
    params = params_of("params: {learning_rate: 0.001, lora_alpha: 16.000, max_cost_usd: '2.500'}")
    assert (params.learning_rate, params.lora_alpha, params.max_cost_usd) == (0.001, 16, 2.5)
    assert parse_generate_request({"params": {"prompts": ["a"], "name": "n", "strength": "1.000"}}, {}).params.strength


@pytest.mark.parametrize(
    "read",
    [
        lambda: params_of("params: {steps: 2.000}"),
        lambda: params_of("params: {max_seconds: 2.000}"),
        lambda: params_of('{"params": {"steps": 2.000}}', "r.json"),
        lambda: job_with("n", "train: {steps: 2.000}"),
        lambda: job_with("n", "train: {steps: '2.000'}"),
        lambda: job_with("n", "train: {lr_scheduler_params: {num_warmup_steps: '2.000'}}"),
        lambda: parse_request({"params": {"steps": "2.000"}}, {}),
        lambda: parse_request({"params": {"max_seconds": " 2.000"}}, {}),
        lambda: parse_request({"params": {"steps": typed_number("2.000")}}, {}),
        lambda: parse_request({}, {"save_every": "2.000"}),
        lambda: parse_request({}, {"config": '{"train": {"steps": 2.000}}'}),
        lambda: parse_generate_request({"params": {"prompts": ["a"], "name": "n", "step": ["2.000"]}}, {}),
        lambda: apply_flags(SampleItem(prompt="a --seed 2.000"), 0),
        lambda: Settings.from_env({"LORAPOD_MAX_SECONDS": "2.000"}),
    ],
)
def test_a_point_that_may_separate_thousands_is_refused(read):
    with pytest.raises(JobError, match=r"ambiguous, so write either 2000 or 2\."):
        read()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("max_seconds: 1:30", 'not "1:30"'),
        ("steps: 0x10", 'not "0x10"'),
        ("steps: 2,000", "thousands with no separator"),
        ("max_cost_usd: 1,5", "decimals with a point"),
        ("steps: 1\n  seed: 2\n  'steps': 3", "steps is given twice, on line 2 and on line 4"),
        ("steps: 1\nparams: {seed: 2}", "params is given twice, on line 1 and on line 3"),
        ("default_caption: a fan of #1", "params.default_caption is cut short by a #"),
        ("sample_prompts:\n  - at dusk #nofilter", r"sample_prompts\[0\] is cut short"),
        ("trigger_word: #ohwx", "trigger_word is cut short"),
        ("dataset_path: shoot #2", "dataset_path is cut short"),
        ("sample_prompts:\n  - [trigger] on a beach", "Line 3 has text that starts with a bracket"),
        ("sample_prompts: [trigger]", 'must be a list .* not "\\[trigger\\]"'),
        ("sample_prompts:\n  - a sign: open", "has a colon in its text"),
        (r'dataset_path: "C:\temp\new"', "dataset_path is a Windows path in double quotes"),
        (r'output_path: "D:\Loras"', "output_path is a Windows path"),
        (r'datasets: ["data\anna"]', r"datasets\[0\] is a Windows path"),
        ("trigger_word: \u201cohwx\u201d", "trigger_word is in curly quotes"),
        ("name: \u2018n\u2019", "name is in curly quotes"),
    ],
)
def test_an_unclear_value_in_yaml_is_refused(text, says):
    with pytest.raises(JobError, match=says):
        params_of(f"params:\n  {text}\n")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"steps": 1, /* "a": {\n*/ "config": {"steps": "}"},\n"st\\u0065ps" : 3}', "on line 1 and on line 3"),
        (r'{"dataset_path": "C:\temp"}', "is a Windows path in double quotes"),
        ("{\u201csteps\u201d: 1}", "Line 1 has curly quotes"),
    ],
)
def test_an_unclear_value_in_json_is_refused(text, says):
    with pytest.raises(JobError, match=says):
        params_of(f'{{"params": {text}}}', "r.json")


def test_comments_merges_and_plain_windows_paths_are_not_refused():
    text = r"""
    base: &base {steps: 1, seed: 2}
    job: {<<: *base, steps: 3}
    prompts: ["a #1", 'say "hi"']  #quoted
    default_caption: a C# book # a comment
    trigger_word: ohwx #rare
    dataset_path: C:\temp\new
    mask_path: "C:\\temp"
    """
    assert list(parse_yaml(text).values())[1:] == [
        {"steps": 3, "seed": 2},
        ["a #1", 'say "hi"'],
        "a C# book",
        "ohwx",
        r"C:\temp\new",
        r"C:\temp",
    ]


def test_a_prompt_flag_with_two_values_is_refused():
    with pytest.raises(JobError, match="gives seed twice"):
        apply_flags(SampleItem(prompt="a --seed 1 --d 2"), 0)


def test_an_optimisers_arguments_may_be_in_quotes():
    train = {"optimizer_params": {"weight_decay": "1e-2", "betas": ["0.9", 0.99], "decouple": "false"}}
    arguments = parse_process(MINIMAL | {"train": train}).train.optimizer_params
    assert arguments == {"weight_decay": 0.01, "betas": [0.9, 0.99], "decouple": False}


def test_what_is_written_reads_back_the_same_here_and_in_yaml_1_1():
    texts = [*WORDS, "null", "False", "nO", "a #1", "[trigger]", "\u201ca\u201d", "C:\\temp", ""]
    process = {"prompts": texts, "other": texts, "numbers": [1e-6, 1e22, 2.0, 1.125, 500, -1, True, None]}
    written = dump_job("007", process, {})
    for document in (parse_yaml(written), yaml.safe_load(written)):
        assert json.dumps(document["config"]) == json.dumps({"name": "007", "process": [process]})


@pytest.mark.parametrize(("name", "composed"), [("cafe\u0301", "caf\xe9"), ("हिंदी", "हिंदी"), ("น้ำ", "น้ำ")])
def test_a_jobs_name_may_have_combining_marks(name, composed):
    assert job_with(name).name == composed


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("LORAPOD_MODEL=a\n\nLORAPOD_MODEL=b", "LORAPOD_MODEL on line 3 is given twice"),
        ("LORAPOD_STORE=\u201cs3://a\u201d", "is in curly quotes"),
        (r'LORAPOD_WORKSPACE="D:\train"', "is a Windows path in double quotes"),
    ],
)
def test_an_unclear_setting_in_a_dot_env_file_is_refused(text, says):
    with pytest.raises(JobError, match=says):
        parse_env_file(saved(text, ".env"))
    assert parse_env_file(saved(text.replace("LORAPOD", "OTHER"), ".env"))


def _fields(annotation, key=""):
    """Yield each key of a schema, and of the schemas in it, with each type that it may hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from _fields(field.annotation, name)
    elif annotation in (int, str):
        yield key, annotation
    elif not re.match(r"dict\[", str(annotation)):
        for inner in get_args(annotation):
            yield from _fields(inner, key)


def test_the_reader_knows_every_schemas_counts_and_free_texts():
    fields = {field for schema in (Request, GenerateRequest, ProcessConfig, RunPodOptions) for field in _fields(schema)}
    for key in {key for key, kind in fields if kind is int}:
        with pytest.raises(JobError, match="ambiguous"):
            parse_yaml(f"{key}: 2.000")
    read_as_numbers = {key for key, kind in fields if kind is str and parse_yaml("007", key) != "007"}
    assert read_as_numbers == {  # Each takes one of a few names.
        *("model", "type", "dtype", "arch", "device", "qtype", "qtype_te", "optimizer", "lr_scheduler", "format"),
        *("timestep_type", "content_or_style", "loss_type", "data_centers"),
    }
