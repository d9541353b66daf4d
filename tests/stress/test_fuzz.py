"""Our parsers on damaged and absurd input: each gives a value or a clear error of its own kind, and none hangs.

A case follows from its parser's name and its number alone. Nothing here fetches, or starts a job.
"""

import contextlib
import copy
import functools
import gzip
import json
import math
import random
import shutil
import signal
import tarfile
import typing
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml

from lorapod.client.pod_options import RunPodOptions, parse_options
from lorapod.client.request_file import load_request
from lorapod.config import schema
from lorapod.config.checks import check_fit, model_of
from lorapod.config.generate_params import GenerateParams, GeneratePrompt, LoraEntry
from lorapod.config.generate_request import parse_generate_request
from lorapod.config.job_file import dump_job, load_job, parse_process, parse_yaml
from lorapod.config.request import Params, parse_request
from lorapod.config.samples import previews_of
from lorapod.config.supported_keys import check_support
from lorapod.config.trigger import caption_variants
from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetBudget, DatasetLimits
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.data.captions.metadata import read_rows
from lorapod.data.captions.text import decode_text
from lorapod.formats import checkpoint, events, records
from lorapod.formats.metrics import read_metrics
from lorapod.models import MODELS
from lorapod.preflight.generation.check import check_generation
from lorapod.preflight.generation.pictures import LocalFiles, order_pictures
from lorapod.preflight.validate import check_request
from lorapod.process.log_lines import LogLines
from lorapod.run_state import fingerprint
from lorapod.sources import archives
from lorapod.sources.folder import BudgetedFolder, SourceError
from lorapod.stores.url import choose_store
from tests.support import FORMAT_1
from tests.support.intake import tarred, zipped

HANG_CPU_SECONDS = 20
TEXTS = [
    *("", " ", "\n", "\0", "\ud800", "é", "日本", "😀", "²", "٣", "\u202e", "a" * 300, "9" * 5000, "x y " * 3000),
    *("0", "-1", "1e3", "1e999", "nan", "1_0", "0x10", "true", "null", "1.2.3h", "90m", "auto", "cuda:0", "a|b", "|"),
    *(".", "..", "/", "~", "~nobody/x", "a/../b", "C:\\x", "s3://", "s3://b/../k", "hf://a", "http://[", "store://x"),
    *("${HOME}", "${", "[name]", "[trigger]", "--w", "a --w 64 --d -1", "%s {0}", "\\1", *MODELS),
]
NUMBERS = [0, 1, -1, 2, 31, 64, 0.5, 1e-320, 1e308, 2**32, 2**63, 10**400, math.inf, -math.inf, math.nan]
SECTIONS = [kind for kind in vars(schema).values() if isinstance(kind, type) and issubclass(kind, schema.Section)]
KEYS = sorted({key for kind in (Params, RunPodOptions, *SECTIONS) for key in kind.model_fields} | {"input", "job"})
SYNTAX = [
    *"\"'[]{}:,;|#&*!%?-=<>\\\t\r\n\0",
    *(
        "&a ",
        "*a ",
        "<<: ",
        "? ",
        "- ",
        "---\n",
        "%YAML 1.1\n",
        "\\UFFFFFFFF",
        "\\ud800",
        "/*",
        "*/",
        "//",
        "${",
        "${X}",
    ),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "binary", "set", "omap", "pairs", "timestamp", "map", "seq")),
    *("0x" + "f" * 4000, "1:" * 300 + "1.0", "0b_", "._", "NaN", "1e999", "[" * 40, "[name]", "\ufeff"),
]
PROCESS = {
    "model": {"name_or_path": "m", "arch": "wan22_14b", "qtype": "uint4|a", "model_kwargs": {"train_low_noise": True}},
    "network": {"type": "lora", "linear": 4, "pretrained_lora_path": ["a"]},
    "datasets": [{"folder_path": "d", "resolution": [64], "mask_path": "k", "control_path": []}],
    "train": {"steps": 10, "lr": 1e-4, "optimizer": "adamw", "optimizer_params": {"betas": [0.9, 0.99]}},
    "save": {"push_to_hub": True, "hf_repo_id": "me/loras"},
    "sample": {"prompts": ["a --w 64"], "samples": [{"prompt": "b --d 1", "ctrl_img": "c"}]},
    "validation": {"holdout": 0.1},
}
JOB = {"job": "extension", "config": {"name": "n", "process": [PROCESS]}, "meta": {"name": "[name]"}}
REQUEST = {
    "action": "train",
    "model": "wan22_14b",
    "params": {"name": "n", "store": "s3://b/k", "sample_prompts": ["a", {"prompt": "b"}], "config": PROCESS},
}
GENERATE = {
    "action": "generate",
    "model": "wan22_14b",
    "params": {
        "prompts": ["a", {"prompt": "b", "width": 64, "num_frames": 5}],
        "loras": ["a_high.safetensors", {"source": ["https://a/b", "c"], "strength": 1}],
        "strength": [0.5, 1],
        "config": {"train": {"dtype": "fp32"}, "model": {"quantize": True, "qtype": "int8"}},
    },
}
RUNPOD = {"gpu": "H100, 4090", "cloud": "secure", "env": {"A": "b"}, "stop_after": "90m", "data_centers": ["EU"]}
S3_CONFIG = {"accessId": "a", "accessSecret": "b", "bucketName": "c", "endpointUrl": "http://127.0.0.1:1"}
FILES = {"a.png": b"pixels" * 50, "sub/b é.txt": b"a caption", "x" * 120 + ".txt": b"long"}
LINKS = {"c": {"type": tarfile.SYMTYPE, "linkname": "a.png"}, "d": {"type": tarfile.LNKTYPE, "linkname": "a.png"}}


class Hang(BaseException):
    """No parser's `except` can take it for damage."""


def absurd(rng, depth=2):
    kind = rng.randrange(8 if depth else 6)
    if kind < 6:
        return rng.choice([TEXTS, TEXTS, TEXTS, NUMBERS, NUMBERS, [None, True, False]][kind])
    items = [absurd(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 6 else {rng.choice(rng.choice([KEYS, TEXTS])): item for item in items}


def changed(rng, value, keys=KEYS):
    """A copy in which a few values are replaced, removed or added."""
    top = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places = [top]
        for place in places:
            inner = place.values() if isinstance(place, dict) else place
            places += [item for item in inner if item and isinstance(item, dict | list)]
        place, action = rng.choice(places), rng.random()
        key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if action < 0.15 and place is not top:
            del place[key]
        else:
            place[rng.choice(keys) if action < 0.45 and isinstance(place, dict) else key] = absurd(rng)
    return top[0]


def damaged(rng, data, pieces=SYNTAX):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, action = rng.randrange(len(data) + 1), rng.randrange(10)
        if action < 4:
            at = data.find(b" ", at) + 1 if action < 3 else at  # where a value begins
            data[at:at] = rng.choice(pieces).encode(errors="replace")
        elif action < 8:
            new = rng.choice([rng.randbytes(1), bytes(4), b"\xff" * 2, b"\xff" * 8])
            data[at : at + len(new)] = new
        else:
            del data[at : at + rng.choice([1, 20, len(data)])]
    return bytes(data)


def document(rng, value):
    """The path of a YAML or JSON file, in which the values or the syntax are wrong."""
    path, is_whole = Path(rng.choice(["file.yaml", "file.jsonc"])), rng.random() < 0.5
    value = changed(rng, value, [*KEYS, 1, None, True, 1.5]) if is_whole else value
    text = yaml.safe_dump(value, sort_keys=False) if path.suffix == ".yaml" else json.dumps(value)
    path.write_bytes(text.encode() if is_whole else damaged(rng, text.encode()))
    return path


def checked(data):
    """As far as the worker goes before it touches a store or a source."""
    request, settings = parse_request(data, {}), Settings.from_env()
    job = check_request(settings, request.known_model(), request.params, "n", Redactor())
    fingerprint.of_settings(job.model, job.process, uses_builtin_trainer=True)
    written = parse_yaml(dump_job("n", job.block, {}))["config"]["process"][0]
    assert parse_process(written).train.steps == job.process.train.steps
    return request


def request(rng):
    params = checked(changed(rng, REQUEST)).params
    choose_store(Settings.from_env(), "n", params.store, changed(rng, S3_CONFIG))


def generate_request(rng):
    keys = [key for kind in (GenerateParams, LoraEntry, GeneratePrompt) for key in kind.model_fields]
    parsed = parse_generate_request(changed(rng, GENERATE, keys), {})
    if parsed.params.job_names:
        raise SourceError("names a job")
    generation = check_generation(Settings.from_env(), parsed, {}, Redactor(), "id")
    for each in order_pictures(generation, LocalFiles(), Path()):
        assert (each.picture.request.width % 16, min(each.picture.shape) > 0) == (0, True)


def job_file(rng):
    for process in load_job(document(rng, JOB)).processes:
        check_support(process, strict=False)
        check_fit(model_of(process), process)
        previews_of(model_of(process), process)


def request_file(rng):
    with warnings.catch_warnings(action="ignore"):
        found = load_request(document(rng, rng.choice([JOB, REQUEST, {"input": REQUEST}]) | {"runpod": RUNPOD}))
    parse_options(found.pop("runpod", None))
    checked(found)


def runpod_block(rng):
    limit = parse_options(changed(rng, RUNPOD, [*RunPodOptions.model_fields, "spot", "min_ram", 1, None])).limit_seconds
    assert limit is None or math.isfinite(limit)


def prompt_flags(rng):
    flags = [f"--{flag}" for flag in ("w", "h", "n", "d", "l", "s", "m", "frames", "fps", "ctrl_img", "x", "")]
    words = [rng.choice(rng.choice([flags, TEXTS, ["64", "1"]])) for _ in range(rng.randrange(8))]
    process = parse_process(PROCESS | {"trigger_word": rng.choice(TEXTS), "sample": {"prompts": [" ".join(words)]}})
    (preview,) = previews_of(MODELS["wan21_1b"], process)
    assert (preview.width % 16, preview.frames % 4, math.isfinite(preview.guidance + preview.fps)) == (0, 1, True)


def caption(rng):
    text = rng.choice(["a café, at “dusk”", "[trigger], 猫の写真です", "кошка, на столе", "a,b\r\nc"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "cp932", "cp1251"])
    try:
        text, _ = decode_text(damaged(rng, text.encode(encoding, "replace")))
    except ValueError:
        raise SourceError("is not text") from None
    assert not {"\0", "\r"} & set(text)
    dataset = schema.DatasetConfig(folder_path="d", shuffle_tokens=True, token_dropout_rate=0.3)
    assert all("ohwx" in variant for variant in caption_variants(text, "ohwx", dataset))


def table(rng):
    row = {"file_name": "a.png", "text": ["a cat", "b"]}
    name, text = rng.choice(
        [
            ("metadata.jsonl", f"{json.dumps(changed(rng, row))}\n{json.dumps(row)}"),
            ("metadata.csv", 'file_name,text\na.png,"a ""cat"",\nasleep"\nb.png, a dog, awake\n'),
            ("metadata.tsv", "Title\n\ncaption\tn\tImage\r\na cat\t1\ta.png\r\n"),
        ]
    )
    try:
        rows = list(read_rows(name, decode_text(damaged(rng, text.encode()))[0]))
    except ValueError as error:
        raise SourceError(str(error)) from None
    assert all(file and isinstance(words, str) for file, words in rows)


def _damaged_tar(rng):
    """With each header's checksum made good, so that the damage is read."""
    data = bytearray(tarred(FILES | LINKS, format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
    headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    for at in rng.sample(headers, 2):
        size = rng.choice([-1024, -512, -1, 0, 1, 2**20, 2**62, 2**80]).to_bytes(12, signed=True)
        start, new = rng.choice(
            [
                (124, size if size[0] else b"\x80" + size[1:]),
                (156, rng.choice(b"0123567LKSxg").to_bytes()),
                (rng.choice([0, 157, 345]), rng.choice(TEXTS).encode(errors="replace")[:99] + b"\0"),
                (rng.randrange(600), rng.randbytes(4)),
            ]
        )
        data[at + start : at + start + len(new)] = new
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return rng.choice([bytes, functools.partial(gzip.compress, mtime=0)])(data[: rng.choice([len(data), at + 512])])


def archive(rng):
    name, target = (rng.choice(TEXTS).encode(errors="replace").decode() for _ in range(2))
    makers = [
        lambda: damaged(rng, zipped(FILES, rng.choice([None, "cp850"]))),
        lambda: damaged(rng, tarred(FILES, rng.choice(["", "bz2"]))),
        lambda: _damaged_tar(rng),
        lambda: tarred(FILES | {name: rng.choice([b"x", {"type": tarfile.SYMTYPE, "linkname": target}])}),
    ]
    Path("upload").write_bytes(rng.choice(makers)())
    shutil.rmtree("box", ignore_errors=True)
    limits = DatasetLimits(dataset_bytes=10**6, files=10**9, pixels=0, caption_bytes=0)
    try:
        archives.unpack(Path("upload"), BudgetedFolder(Path("box/a/out"), DatasetBudget(limits)))
    finally:
        assert [path.name for path in (*Path("box").iterdir(), *Path("box/a").iterdir())] == ["a", "out"]
        assert not any(path.is_symlink() for path in Path("box").rglob("*"))


def event(rng):
    values = {"name": "training", "step": 1, "loss": 0.5, "seconds_per_step": 1, "final": True, "picks": {"": 1}}
    values |= {"evaluation": {"kind": "probe", "step": 1, "losses": {"": 1}}, "code": "gpu", "message": "m"}
    values["event"] = rng.choice(typing.get_args(events.Event)).model_fields["event"].default
    line = json.dumps(changed(rng, values, list(values))).encode()
    line, written = damaged(rng, line) if rng.random() < 0.3 else line, []
    lines = LogLines(written.append)
    lines.feed(line)
    lines.close()
    assert not any("\n" in text or "\0" in text for text in written)
    try:
        found = events.parse_event(line)
    except ValueError:
        raise SourceError("is no event") from None
    assert not isinstance(found, events.Evaluated) or isinstance(found.evaluation.loss, float)


def checkpoint_file(rng):
    """Damage that the checksum must show, or absurd content under a good checksum."""
    arrays, path, is_whole = {"w": np.arange(8, dtype=np.float32)}, Path("checkpoint"), rng.random() < 0.5
    content = [4, {"seed": 1}, {"precision": "int8"}]
    if is_whole:
        content[rng.randrange(3)] = absurd(rng)
    data = safetensors.numpy.save(arrays, checkpoint.checkpoint_metadata(*content, arrays))
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))  # the library's order is random
    if in_header := not is_whole and rng.random() < 0.5:
        header["w"] |= rng.choice([{}, {"dtype": "BF16", "shape": [16]}, {"dtype": "F8_E4M3", "shape": [32]}])
        header = changed(rng, header) if rng.random() < 0.7 else header
    data = len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + data[end:]
    path.write_bytes(data if is_whole or in_header else damaged(rng, data))
    assert checkpoint.newest_precision({4: path})[0] in (0, 4)
    if not (found := checkpoint.read_checkpoint(path)):
        raise SourceError("is damaged")
    assert is_whole or [found.step, found.fingerprint, found.state] == content
    assert (f"{found.step:09d}".lstrip("-").isdecimal(), found.state.get("absent")) == (True, None)
    fingerprint.differences(found.fingerprint, {"seed": 1})


@functools.cache
def _stored():
    kinds = {"result.json": records.StoredResult, "attempt-*.json": records.StoredAttempt}
    found = [(kind, sorted(FORMAT_1.rglob(name))[0]) for name, kind in kinds.items()]
    captions = (records.StoredCaptions, {"format": 1, "captions": {"a": "b"}})
    return [captions, *((kind, json.loads(path.read_bytes())) for kind, path in found)]


def record(rng):
    kind, values = rng.choice(_stored())
    data = json.dumps(changed(rng, values, list(kind.model_fields))).encode()
    data = damaged(rng, data) if rng.random() < 0.3 else data
    assert all(isinstance(step, int) for curve in read_metrics(data).values() for step, _ in curve)
    if not (found := records.parse_record(kind, "key", {"key": data})):
        raise SourceError("is damaged")
    assert records.parse_record(kind, "key", {"key": found.dump()})
    if isinstance(found, records.StoredAttempt):
        assert not math.isnan(found.charged_seconds + (found.usd_per_hour or 0))
    if isinstance(found, records.StoredResult):
        assert all(".." not in Path(entry.file).parts for entry in (*found.loras, *found.samples))


# Parser -> its cases in the short run, by what one costs.
PARSERS = {
    request: 60,
    generate_request: 150,
    job_file: 80,
    request_file: 50,
    runpod_block: 200,
    prompt_flags: 200,
    caption: 60,
    table: 100,
    archive: 150,
    event: 300,
    checkpoint_file: 200,
    record: 150,
}


@contextlib.contextmanager
def hang_guard():
    """Counts this process's CPU time, so that a busy machine does not set it off."""

    def stop(*_):
        raise Hang

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@pytest.mark.parametrize("times", [1, pytest.param(30, marks=pytest.mark.long)], ids=["short", "long"])
@pytest.mark.parametrize("parser", PARSERS, ids=lambda parser: parser.__name__)
def test_a_parser_gives_a_value_or_a_clear_error(parser, times):
    refusals, faults, count = [], {}, PARSERS[parser] * times
    for number in range(count):
        try:
            with hang_guard():
                parser(random.Random(f"{parser.__name__} {number}"))
        except (JobError, SourceError) as error:
            refusals.append(str(error))
        except (Exception, Hang) as error:
            faults.setdefault(repr(error)[:60], (number, error))
    if faults:
        raise BaseExceptionGroup(f"Cases {[n for n, _ in faults.values()]}", [error for _, error in faults.values()])
    assert 0 < len(refusals) < count  # or the cases would try only one side
    assert [text[:200] for text in refusals if not 0 < len(text) < 5000] == []


def _doubling(first, later, levels=40):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {later.replace('@', f'*a{n}')}\n" for n in range(levels)
    )


BOMBS = {
    "lists.yaml": _doubling("[x]", "[@, @]"),
    "merges.yaml": _doubling("{k: x}", "{<<: [@, @]}"),
    "pairs.yaml": _doubling("[x]", "!!pairs [k: @, k: @]"),
    "keys.yaml": _doubling("[x]", "{? @ : x, ? [@] : x}"),
    "long-text.yaml": _doubling("x" * 20_000, "[@, @]", levels=15),
    "itself.yaml": "a: &a [*a, *a]",
    "merges-itself.yaml": "a: &a {<<: *a, b: *a}",
    "deep.yaml": "- " * 10**5,
    "deep.json": "[" * 10**5 + "]" * 10**5,
    "not-too-deep-to-parse.json": '{"params":' * 100 + "1" + "}" * 100,
    "open-comments.jsonc": "/* " * 10**5,
    "open-strings.jsonc": '"\\' * 10**5,
    "open-variables.json": "${" * 10**5,
    "digits.yaml": "1" * 10**5,
    "base-60.yaml": "!!int 1" + ":1" * 10**5,
}


@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.parametrize("load", [load_job, load_request])
def test_a_bomb_is_refused(load, name):
    Path(name).write_text(BOMBS[name])
    with hang_guard(), pytest.raises(JobError, match=r"too large|too deeply|cannot be parsed|is not a (job|request)"):
        load(Path(name))


@pytest.mark.parametrize("place", ["params", "config", "runpod"])
def test_a_flood_of_unknown_keys_is_counted(place):
    keys = {f"unknown_learning_rate_of_the_sample_{n}": 1 for n in range(50_000)}
    with hang_guard(), pytest.raises(JobError, match=r"And 49990 more\.$"):
        parse_options(keys) if place == "runpod" else checked(
            {"params": {"config": keys} if place == "config" else keys}
        )


def test_a_table_of_very_many_columns_and_rows():
    with hang_guard():
        assert len(list(read_rows("metadata.csv", "file_name,text" + ",x" * 20_000 + "\na.png,b" * 20_000))) == 20_000


def test_a_time_limit_that_would_overflow_is_refused():
    with pytest.raises(JobError, match="stop_after must be less than"):
        parse_options({"stop_after": 1e308})


def test_an_evaluation_with_no_loss_is_no_event():
    with pytest.raises(ValueError, match="at least 1 item"):
        events.parse_event(b'{"event": "evaluated", "evaluation": {"kind": "probe", "step": 1, "losses": {}}}')
