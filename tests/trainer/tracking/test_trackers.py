"""The real libraries: W&B offline or against a loopback stand-in, and TensorBoard's own reader."""

import contextlib
import gzip
import io
import json
import os
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from lorapod.config.schema import ProcessConfig
from lorapod.formats import events
from lorapod.formats.metrics import Evaluation, read_metrics
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.scores import Scores
from lorapod.models import MODELS
from lorapod_trainer import tracking
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.tracking.process import TrackerProcess
from tests.support import ROOT, eventually
from tests.support.handler import alive, train
from tests.support.media import photo, photos
from tests.support.server import Server

KEY = "0123456789" * 4
RUN_ID = "feedc0de" * 4


class _Wandb(BaseHTTPRequestHandler):
    """As much of W&B's API as a run needs. `server.refuses` is the end of the paths that get a 401."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.seen.append(SimpleNamespace(path=self.path, body=body))
        self.server.answering.wait()
        data = {}
        if b"upsertBucket" in body:
            asked = json.loads(body)["variables"]
            project = {"name": asked["project"], "entity": {"name": "team"}}
            data = {"upsertBucket": {"bucket": {"id": "1", "name": asked["name"], "project": project}}}
        elif b"createRunFiles" in body:
            names = json.loads(body)["variables"]["files"]
            files = [{"name": name, "uploadUrl": f"{self.server.url}/upload/{name}"} for name in names]
            data = {"createRunFiles": {"files": files}}
        answer = json.dumps({"data": data}).encode()
        self.send_response(401 if self.path.endswith(self.server.refuses) else 200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """In every test, since W&B's service is no Python, and the tests' guard cannot hold it to loopback."""
    with Server(_Wandb) as server, tempfile.TemporaryDirectory() as scratch:  # short enough for a socket's path
        server.seen, server.refuses, server.answering = [], (), threading.Event()
        server.answering.set()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("LORAPOD_SEND_TO", "wandb")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("TMPDIR", scratch)
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        monkeypatch.setattr(tracking, "END_SECONDS", 120)
        monkeypatch.setattr(tracking, "STOP_SECONDS", 120)
        yield server
        server.answering.set()


@contextlib.contextmanager
def attempt(start_step=0, **keys):
    """A tracked block of a job with these keys. No process and no scratch file may outlive it."""
    process = ProcessConfig.model_validate({"datasets": [{"folder_path": "d"}], "model": {"name_or_path": "m"}, **keys})
    job = SimpleNamespace(model=MODELS["flux_dev"], process=process, outputs=OutputFolder.of("mine", process))
    warnings, before = [], set(psutil.Process().children(recursive=True))
    reporter = Reporter(lambda event: warnings.append(event.message) if isinstance(event, events.Warned) else None)

    def processes():
        return [child.pid for child in psutil.Process().children(recursive=True) if child not in before]

    def steps(*losses):
        for step, loss in enumerate(losses, start_step + 1):
            reporter.emit(events.Step(step=step, loss=loss, seconds_per_step=0.5))

    started = []
    try:
        with tracking.tracked(job, RUN_ID, start_step, reporter):
            try:
                yield SimpleNamespace(emit=reporter.emit, steps=steps, warnings=warnings, processes=processes)
            finally:
                started = processes()
    finally:
        eventually(lambda: not any(map(alive, started)))
        assert list(Path(tempfile.gettempdir()).iterdir()) == []


def evaluated(step, **losses):
    return events.Evaluated(evaluation=Evaluation(kind="validation", step=step, losses=losses))


def sample(step, index, prompt, suffix="jpg"):
    path = photo(Path(f"samples/1__{step:09d}_{index}.{suffix}").absolute(), size=(48, 32))
    return events.Sample(path=str(path), step=step, prompt=prompt)


def wandb_runs(folder):
    """Each attempt's records, from the LevelDB log format of its .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, pending, records = path.read_bytes(), 7, b"", []
        while at < len(data):
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or its last part
                records.append(Record.FromString(pending))
                pending = b""
            at += left if (left := -at % 2**15) < 7 else 0
        kinds = {}
        for record in records:
            kind = record.WhichOneof("record_type")
            kinds.setdefault(kind, []).append(getattr(record, kind))
        rows = [values(row.item) for row in kinds.get("history", [])]
        runs.append(SimpleNamespace(folder=path.parent, kinds=kinds, run=kinds["run"][0], rows=rows))
    return runs


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def curve(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def board(folder):
    """Tag -> steps and values, as TensorBoard shows them."""
    (run,) = Path(folder).iterdir()
    reader = EventAccumulator(str(run), size_guidance={"tensors": 0}).Reload()
    tags = reader.Tags()["tensors"]
    return {tag: [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in reader.Tensors(tag)] for tag in tags}


@pytest.mark.long
def test_a_request_is_tracked_and_continues_its_runs_on_another_worker(tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "patient").mkdir()  # a loaded machine must not cut the trackers short
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(tmp_path / "patient"))
    (tmp_path / "patient" / "lorapod_trainer").symlink_to(ROOT / "ai-toolkit" / "lorapod_trainer")
    (tmp_path / "patient" / "run.py").write_text(
        "import lorapod_trainer.tracking\nlorapod_trainer.tracking.END_SECONDS = 120\n"
        + (ROOT / "ai-toolkit" / "run.py").read_text()
    )
    os.environ.update(WANDB_API_KEY=KEY, WANDB_MODE="offline", WANDB_DIR=str(tmp_path / "offline"))
    caplog.set_level("INFO", "lorapod")
    config = {"log_dir": str(tmp_path / "logs"), "train": {"dtype": "fp32"}, "sample": {"sample_steps": 1}}
    params = {"name": "mine", "model_path": str(tiny("flux_dev")), "dataset_path": str(photos(tmp_path / "photos"))}
    params |= {"resolution": 64, "sample_prompts": ["a cat"], "store": str(tmp_path / "store"), "config": config}
    for steps in (2, 4):
        monkeypatch.setenv("LORAPOD_WORKSPACE", str(tmp_path / f"worker{steps}"))
        result = train(steps=steps, **params)
        assert result["resumed_from_step"] == steps - 2
        assert [text for text in result["warnings"] if "Tracking" in text] == []
        assert KEY not in json.dumps(result)
    assert "Weights & Biases: " in caplog.text
    assert KEY not in caplog.text

    one, two = wandb_runs("offline")
    assert (two.run.run_id, two.run.project, two.run.display_name) == (one.run.run_id, "lorapod", "mine")
    assert [curve(run.rows, "loss")[-1][0] for run in (one, two)] == [2, 4]
    probes = read_metrics(Path("worker4/output/mine/metrics.jsonl").read_bytes())["probe_loss"]
    assert curve(one.rows + two.rows, "probe_loss") == probes
    shown = board("logs")
    assert shown["probe_loss"] == [(step, pytest.approx(loss)) for step, loss in probes]
    assert [step for step, _ in shown["previews/0"]] == [0, 2, 4]


def test_both_trackers_get_the_scores_and_the_advice(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    scores = Scores(step=2, likeness=0.75, copying=0.5, drift=0.25)
    with attempt(log_dir="logs", logging={"use_wandb": True}) as run:
        run.emit(events.Scored(scores=scores, recommended_step=1, advice="Use step 1."))
    assert run.warnings == []

    (in_wandb,) = wandb_runs("output/mine")
    shown = board("logs")
    for name, value in (scores.metrics() | {"recommended_step": 1}).items():
        assert curve(in_wandb.rows, name) == shown[name] == [(2, value)]
    assert curve(in_wandb.rows, "advice") == [(2, "Use step 1.")]
    assert shown["advice"] == [(2, b"Use step 1.")]


def test_wandb_gets_the_job_and_no_secret_and_a_resumed_job_continues_its_run(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    keys = {"logging": {"project_name": "cats", "run_name": "tabby"}, "trigger_word": f"ohwx {KEY}"}
    with pytest.raises(ZeroDivisionError), attempt(**keys) as first:
        first.emit(sample(0, 1, f"a cat {KEY}"))
        first.steps(4, 3, 2)
        first.emit(evaluated(3, high_noise=1, low_noise=2))
        raise ZeroDivisionError
    with attempt(1, **keys) as second:
        second.steps(3.5, 2.5, 1)
    assert first.warnings == second.warnings == server.seen == []

    one, two = wandb_runs("output/mine")
    assert {(r.run.run_id, r.run.project, r.run.display_name) for r in (one, two)} == {(RUN_ID, "cats", "tabby")}
    assert [run.kinds["exit"][0].exit_code for run in (one, two)] == [1, 0]
    assert curve(one.rows, "loss") == [(1, 4), (2, 3), (3, 2)]
    assert curve(two.rows, "loss") == [(2, 3.5), (3, 2.5), (4, 1)]
    assert ("*", "step") in [(metric.glob_name, metric.step_metric) for metric in two.kinds["metric"]]
    assert (curve(one.rows, "validation_loss"), curve(one.rows, "validation_loss_low_noise")) == ([(3, 1.5)], [(3, 2)])
    assert curve(one.rows, "previews/1.caption") == [(0, "a cat [redacted]")]
    config = values(one.run.config.update)
    assert (config["model_key"], config["trigger_word"]) == ("flux_dev", "ohwx [redacted]")

    assert not {"environment", "stats", "output", "output_raw", "artifact"} & one.kinds.keys()
    assert (one.run.host, one.run.git.commit) == ("", "")
    (sent,) = (path for path in (one.folder / "files").rglob("*") if path.is_file())
    assert sent.read_bytes() == next(Path("samples").iterdir()).read_bytes()
    assert [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_online_wandb_asks_for_its_old_run_logs_its_link_and_leaves_no_file(server, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    monkeypatch.setenv("WANDB_MODE", "")
    caplog.set_level("INFO", "lorapod_trainer")
    with attempt(7) as job:
        job.steps(0.25)
        job.emit(sample(8, 0, "a cat"))
    assert job.warnings == []
    assert f"Weights & Biases: {server.url}/team/theirs/runs/{RUN_ID}" in caplog.messages
    assert any(b"RunResumeStatus" in request.body and RUN_ID.encode() in request.body for request in server.seen)
    streamed = [json.loads(request.body) for request in server.seen if request.path.endswith("/file_stream")]
    files = [part["files"] for part in streamed if "wandb-history.jsonl" in part.get("files", {})]
    lines = [line for file in files for line in file["wandb-history.jsonl"]["content"]]
    assert curve(map(json.loads, lines), "loss") == [(8, 0.25)]
    assert not any(KEY.encode() in request.body for request in server.seen)
    upserts = [json.loads(request.body)["variables"] for request in server.seen if b"upsertBucket" in request.body]
    assert {asked.get(name) or None for asked in upserts for name in ("host", "commit", "repo")} == {None}
    uploads = {request.path.split("/")[2] for request in server.seen if request.path.startswith("/upload/")}
    assert uploads == {"config.yaml", "wandb-summary.json", "media"}
    assert [path.parent.name for path in Path().rglob("*") if path.is_file()] == ["samples"]


def test_tensorboard_drops_the_steps_after_a_resumed_jobs_checkpoint():
    with attempt(log_dir="logs") as first:
        first.emit(evaluated(0, high_noise=3, low_noise=5))
        first.emit(sample(0, 2, "a clip", "webp"))
        first.emit(events.Sample(path="replaced.jpg", step=0, prompt=""))
        first.steps(5, 4, 3, 2)
        first.emit(evaluated(2, high_noise=1, low_noise=3))
        first.emit(evaluated(4, high_noise=1, low_noise=1))
    with attempt(2, log_dir="logs") as second:
        second.steps(3.5)
    assert first.warnings == second.warnings == []
    shown = board("logs")
    assert shown["loss"] == [(1, 5), (2, 4), (3, 3.5)]
    assert (shown["validation_loss"], shown["validation_loss_low_noise"]) == ([(0, 4), (2, 2)], [(0, 5), (2, 3)])
    ((step, (*_, encoded)),) = shown["previews/2"]
    picture = Image.open(io.BytesIO(encoded))
    assert (step, picture.format, picture.size) == (0, "JPEG", (48, 32))


@pytest.mark.parametrize(
    ("env", "keys", "warning"),
    [
        ({}, {}, None),
        ({"WANDB_API_KEY": KEY, "LORAPOD_SEND_TO": ""}, {}, None),
        ({"WANDB_API_KEY": " ", "WANDB_MODE": "offline"}, {}, None),
        ({"WANDB_API_KEY": KEY}, {"logging": {"use_wandb": False}}, None),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "disabled"}, {"logging": {"use_wandb": True}}, None),
        ({}, {"logging": {"use_wandb": True}}, "WANDB_API_KEY is not set"),
        ({}, {"log_dir": "s3://bucket/logs"}, "log_dir is a link"),
    ],
    ids=["not_asked_for", "key_alone", "blank_key", "switched_off", "disabled_mode", "no_key", "log_dir_is_a_link"],
)
def test_no_process_starts_without_a_tracker_to_feed(env, keys, warning):
    os.environ.update(env)
    with attempt(**keys) as job:
        assert job.processes() == []
    assert [warning in text for text in job.warnings] == ([True] if warning else [])


def test_the_trainer_imports_no_trackers_library():
    code = "import sys, lorapod_trainer.tracking; sys.exit(bool({'wandb', 'tensorboard'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for name in ("wandb", "tensorboard"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with attempt(log_dir="logs") as job:
        job.steps(1)
    assert [text.split()[-1] for text in sorted(job.warnings)] == ["'lorapod[tensorboard]'", "'lorapod[wandb]'"]


@pytest.mark.long_but("/graphql-401")
@pytest.mark.parametrize(("refuses", "cause"), [("/graphql", "401"), ("/file_stream", "its data was refused")])
def test_a_refusal_by_wandb_is_one_warning_and_tensorboard_continues(server, monkeypatch, refuses, cause):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB__FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
    server.refuses = refuses
    with attempt(log_dir="logs") as job:
        job.steps(2)
        eventually(lambda: job.warnings)
        job.emit(events.Step(step=2, loss=1, seconds_per_step=1))
    (warning,) = job.warnings
    assert cause in warning
    assert "Check WANDB_API_KEY" in warning
    assert board("logs")["loss"] == [(1, 2), (2, 1)]


def test_a_log_dir_that_cannot_be_written_is_one_warning():
    Path("logs").touch()
    with attempt(log_dir="logs") as job:
        job.steps(1, 2)
    (warning,) = job.warnings
    assert "Not a directory" in warning
    assert "Check that log_dir" in warning


@pytest.mark.parametrize(
    ("final", "signalled", "bound"),
    [(True, False, "END_SECONDS"), (False, False, "STOP_SECONDS"), (True, True, "STOP_SECONDS")],
)
def test_a_tracker_that_hangs_holds_up_neither_steps_nor_the_end(server, monkeypatch, final, signalled, bound):
    trackers = []
    monkeypatch.setattr(tracking, "TrackerProcess", lambda *args: trackers.append(TrackerProcess(*args)) or trackers[0])
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(tracking, bound, 0.125)
    server.answering.clear()
    with attempt() as job:
        eventually(lambda: server.seen)
        child, _service = job.processes()
        if signalled:  # during the last previews
            os.kill(child, signal.SIGTERM)
            eventually(lambda: trackers[0].saw_stop)
        os.kill(child, signal.SIGSTOP)
        job.steps(*range(5000))  # more than a pipe holds
        job.emit(events.Saved(step=5000, final=final))
    (warning,) = job.warnings
    assert "had not finished 0.125 s after training" in warning


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_tracker_outlasts_its_groups_stop_and_its_death_is_a_warning(number):
    with attempt(log_dir="logs") as job:
        eventually(lambda: list(Path().glob("logs/*/events*")))
        os.kill(*job.processes(), number)
        job.steps(1)
    if number == signal.SIGKILL:
        assert ["was killed by signal 9" in text for text in job.warnings] == [True]
    else:
        assert (job.warnings, board("logs")["loss"]) == ([], [(1, 1)])


def test_a_killed_trainer_leaves_no_process_and_the_next_removes_its_files(server, monkeypatch):
    code = """
from lorapod_trainer.tracking import TrackerProcess, Reporter, TrackerTask
with TrackerProcess(TrackerTask(tracker="wandb", run_id="a", start_step=0, folder=None, project="p"), Reporter(print)):
    input()
"""
    server.answering.clear()
    env = os.environ | {"WANDB_API_KEY": KEY, "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], *sys.path])}
    with subprocess.Popen([sys.executable, "-c", code], env=env, stdin=subprocess.PIPE) as trainer:
        eventually(lambda: server.seen)
        child, service = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    eventually(lambda: not alive(child.pid) and not alive(service.pid))
    assert list(Path(tempfile.gettempdir()).iterdir())
    with attempt(log_dir="logs"):
        pass
