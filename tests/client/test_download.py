import contextlib
import hashlib
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from benchmarks import downloads as benchmark
from lorapod.client import download, parallel_download
from lorapod.client.job_store import JobStore
from lorapod.client.store_access import StoreAccess
from lorapod.core.errors import JobError
from lorapod.stores.base import StoreLocation
from tests.support.server import Server

RANGE = 10_000
LORA = random.Random(0).randbytes(4 * RANGE + 1)
FILES = {"n.safetensors": LORA, "samples/a.jpg": b"a", "samples/b.jpg": b"b", "report.html": b"<p>", "log.txt": b"log"}
OUT = Path("output/n")


@pytest.fixture(autouse=True)
def _small_ranges(monkeypatch):
    monkeypatch.setattr(parallel_download, "RANGE_BYTES", RANGE)
    monkeypatch.setattr(download, "LARGE_BYTES", 2 * RANGE)


def result_of(files=FILES):
    def entries(part, **more):
        named = ((key, content) for key, content in files.items() if part in key)
        return [{"file": k, "sha256": hashlib.sha256(c).hexdigest(), "bytes": len(c), **more} for k, c in named]

    return {"loras": entries("safetensors", url="signed"), "samples": entries("jpg", step=6, prompt="a cat")}


def pull(store, result=None):
    return download.pull(store, result or result_of(), OUT, lambda _: None)


def pulled():
    files = (path for path in Path("output").rglob("*") if path.is_file() and path.name != "result.json")
    return {path.relative_to(OUT).as_posix(): path.read_bytes() for path in files}


class MemoryStore:
    """A store in memory, whose links lead to `url`."""

    def __init__(self, files=FILES, url=None, kind="s3"):
        self.files = dict(files)
        self.url = url
        self.location = StoreLocation(kind=kind, root="me/loras")
        self.asked = []

    def keys(self, folder, deep=False):
        return [key for key in self.files if key.startswith(f"{folder}/")]

    def read(self, *keys):
        return {key: self.files[key] for key in keys}

    def links(self, keys):
        return {key: f"{self.url}/{key}" for key in keys if self.url}

    def get(self, files):
        self.asked += files
        for key in files.keys() & self.files.keys():
            files[key].parent.mkdir(exist_ok=True)
            files[key].write_bytes(self.files[key])
        return [key for key in files if key in self.files]


@contextlib.contextmanager
def serving(how="ranges", host="127.0.0.1", to=None):
    """`seen` has each request's range and token."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((asked := self.headers["Range"], self.headers["Authorization"]))
            status, headers, body = 200, {}, LORA
            if asked and how != "ignores Range":
                first, last = map(int, re.findall(r"\d+", asked))
                body = LORA[first : last + 1]
                status, headers = 206, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(LORA)}"}
                if first == RANGE and how == "stalls":
                    done.wait()
                body = bytes(len(body)) if first == RANGE and how == "garbles a range" else body
            if to or how == "refuses" or (asked and how == "refuses ranges"):
                status, headers, body = (302, {"Location": to}, b"") if to else (403, {}, b"")
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[:-1] if how == "breaks off" and not asked else body)

        def log_message(self, *_):
            pass

    done = threading.Event()
    with Server(Handler, host) as server:
        server.seen = []
        try:
            yield server
        finally:
            done.set()


def test_a_result_arrives_from_each_kind_of_store(any_store):
    files = FILES | {"captions/10_cat/é 1.txt": b"a cat"}
    for key, content in (files | {"resume/000000006.checkpoint": b"not wanted"}).items():
        any_store.write(key, content)
    with contextlib.closing(JobStore(StoreAccess(url=any_store.url), "n", 0)) as store:
        result = pull(store)
    assert pulled() == files
    paths = [each["path"] for each in (*result["loras"], *result["samples"], result["report"])]
    assert (paths, result["captions_path"]) == ([str(OUT / key) for key in list(FILES)[:4]], str(OUT / "captions"))
    kept = (OUT / "result.json").read_text()
    assert (json.loads(kept)["samples"], result["warnings"], "signed" in kept) == (result["samples"], [], False)


def test_what_is_here_already_is_not_fetched_again():
    pull(MemoryStore())
    (OUT / "samples/b.jpg").write_bytes(b"damaged")
    pull(store := MemoryStore())
    assert (pulled(), [key for key in store.asked if key.endswith(("jpg", "safetensors"))]) == (
        FILES,
        ["samples/b.jpg"],
    )


def test_another_lora_of_the_same_name_is_kept_and_its_report_is_not_used_for_the_new_one():
    for content in (b"first", b"second"):
        pull(MemoryStore(files := FILES | {"n.safetensors": content}), result_of(files))
    assert pull(MemoryStore({key: FILES[key] for key in FILES if key != "report.html"}))["report"] is None
    assert pulled() == FILES | {"n.earlier-1.safetensors": b"first", "n.earlier-2.safetensors": b"second"}


@pytest.mark.parametrize(("files", "problem"), [({}, "is missing"), ({"n.safetensors": LORA[::-1]}, "its checksum")])
def test_a_lora_that_is_missing_or_damaged_leaves_the_folder_as_it_was(files, problem):
    OUT.mkdir(parents=True)
    (OUT / "n.safetensors").write_bytes(b"mine")
    with pytest.raises(JobError, match=f"{problem}. Download it again"):
        pull(MemoryStore(files))
    assert (pulled(), len(list(OUT.iterdir()))) == ({"n.safetensors": b"mine"}, 1)


def test_previews_that_are_missing_or_damaged_cost_only_a_warning():
    result = pull(MemoryStore({"n.safetensors": LORA, "samples/a.jpg": b"damaged"}))
    assert (result["samples"], result["warnings"]) == ([], ["The store has lost or damaged 2 previews."])
    assert pulled() == {"n.safetensors": LORA}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, name) for kind in ("loras", "last_loras", "samples") for name in ("../x", "samples/..", "{}/x")),
        ("samples", "n.safetensors"),
        ("loras", "samples/a.jpg"),
    ],
)
def test_a_result_that_has_an_invalid_file_path_is_not_fetched(tmp_path, kind, name):
    entry = result_of()["samples"][0] | {"file": name.format(tmp_path)}
    with pytest.raises(JobError, match="invalid file path"):
        pull(store := MemoryStore(), result_of() | {kind: [entry]})
    assert (store.asked, list(tmp_path.iterdir())) == ([], [])


def test_edited_captions_are_set_aside_and_unchanged_ones_are_not():
    store = MemoryStore(FILES | {"captions/a.txt": b"a cat"})
    pull(store)
    pull(store)
    assert not (OUT / "captions.earlier-1").exists()

    (OUT / "captions/a.txt").write_text("my cat")
    pull(store)
    assert (OUT / "captions.earlier-1/a.txt").read_text() == "my cat"
    assert (OUT / "captions/a.txt").read_text() == "a cat"


def test_captions_whose_names_leave_their_folder_are_skipped():
    pull(MemoryStore(FILES | dict.fromkeys(["captions/..", "captions/../../x.txt", "captions/../n.safetensors"], b"x")))
    assert pulled() == FILES


@pytest.mark.parametrize("obstacle", ["output/n", "output/n/result.json/x"])
def test_a_folder_that_cannot_be_written_is_named(obstacle):
    Path(obstacle).parent.mkdir(parents=True)
    Path(obstacle).touch()
    with pytest.raises(JobError, match="another folder with --out"):
        pull(MemoryStore())


@pytest.mark.parametrize("is_large", [True, False])
def test_only_a_large_file_comes_in_ranges(monkeypatch, is_large):
    monkeypatch.setenv("HF_TOKEN", "for-the-hub-alone")
    monkeypatch.setattr(download, "LARGE_BYTES", len(LORA) + (not is_large))
    with serving() as server:
        pull(store := MemoryStore(url=server.url))
    asked, tokens = zip(*server.seen, strict=True)
    firsts = {each and int(re.findall(r"\d+", each)[0]) for each in asked}
    assert (firsts, set(tokens)) == (set(range(0, len(LORA), RANGE)) if is_large else {None}, {None})
    assert (pulled(), "n.safetensors" in store.asked) == (FILES, False)


@pytest.mark.parametrize("how", ["ignores Range", "refuses ranges", "garbles a range", "stalls", "is not installed"])
def test_when_ranges_fail_the_file_comes_in_one_piece(monkeypatch, capfd, how):
    monkeypatch.setattr(parallel_download, "STALL_SECONDS", 1 if how == "stalls" else 60)
    if how == "is not installed":
        Path("hf_transfer.py").write_text("raise ImportError")
        monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with serving(how) as server:
        pull(store := MemoryStore(url=server.url))
    assert (pulled(), server.seen[-1][0], "n.safetensors" in store.asked) == (FILES, None, False)
    assert server.url not in "".join(capfd.readouterr())


@pytest.mark.parametrize("how", ["refuses", "breaks off"])
def test_when_a_link_fails_the_file_comes_through_the_store(monkeypatch, how):
    monkeypatch.setattr(download, "LARGE_BYTES", 2 * len(LORA))
    with serving(how) as server:
        pull(store := MemoryStore(url=server.url))
    assert (pulled(), len(server.seen), store.asked[0]) == (FILES, 1, "n.safetensors")


@pytest.mark.parametrize("how", ["ranges", "ignores Range"])
def test_the_hubs_token_does_not_follow_a_redirect_to_another_host(monkeypatch, how):
    monkeypatch.setenv("HF_TOKEN", "for-the-hub-alone")
    with serving(how, "127.0.0.2") as cdn, serving(to=f"{cdn.url}/blob") as hub:
        pull(store := MemoryStore(url=hub.url, kind="hf"))
    assert [{token for _, token in server.seen} for server in (hub, cdn)] == [{"Bearer for-the-hub-alone"}, {None}]
    assert (pulled(), "n.safetensors" in store.asked, bool(cdn.seen[-1][0])) == (FILES, False, how == "ranges")


def test_the_benchmark_times_both_ways_and_refuses_a_download_that_failed(monkeypatch, capsys):
    benchmark.main(["--mb", "0.05", "--pairs", "1"])
    assert re.search(r"hf_transfer [\d.]+ s, in one piece [\d.]+ s: ratio", capsys.readouterr().out)
    monkeypatch.setattr(parallel_download, "in_ranges", lambda *_: False)
    with pytest.raises(RuntimeError, match="did not fetch"):
        benchmark.measure(1000, 1e9, 1)
