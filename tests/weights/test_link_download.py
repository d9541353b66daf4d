"""A worker's download of a single file, from a loopback site and a loopback Hub."""

import json
from pathlib import Path

import pytest

from lorapod.config.schema import ModelConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.models import MODELS
from lorapod.run_state import fingerprint
from lorapod.sources.safetensors_header import fetch_header
from lorapod.weights import disk_space, download_task
from lorapod.weights.cache_dirs import download_roots
from lorapod.weights.verify import check_weights
from tests.support.handler import send, train
from tests.support.media import photos
from tests.support.single_files import SIGNATURE, TOKEN, full_width_header, header_of, save_single_file
from tests.support.tasks import run_tasks_here, use_hub_here
from tests.support.tiny import build_model
from tests.support.weights import model_folder

KEY = "wan21_1b"
MODEL = MODELS[KEY]


@pytest.fixture(autouse=True)
def _stock_model_on_the_hub(hub, monkeypatch):
    use_hub_here(monkeypatch, hub.url)
    run_tasks_here(monkeypatch, download_task)
    model_folder(hub.repo(MODEL.repo), KEY)


@pytest.fixture
def file(tiny, hub):
    return save_single_file(hub.repo("me/tunes") / "v1" / "my tune.safetensors", KEY, tiny(KEY) / "transformer")


def prefetch(source):
    return send({"action": "prefetch", "model": KEY, "params": {"model_path": str(source)}})


def downloaded(source):
    return Path(prefetch(source)["cache"]["components"]["transformer"]).read_bytes()


def test_a_path_a_link_and_the_hub_give_one_fingerprint_and_the_stock_encoders(file, hub, model_site):
    sources = [
        file,
        model_site.share(file.read_bytes()),
        "me/tunes/v1/my tune.safetensors",
        "https://huggingface.co/me/tunes/blob/v2/v1/my%20tune.safetensors",
    ]
    fingerprints = []
    for source in [*sources, *sources]:
        paths = {name: Path(path) for name, path in prefetch(source)["cache"]["components"].items()}
        fingerprints.append(fingerprint.of_weights(MODEL, ModelConfig(name_or_path=str(source)), paths)["weights"])

    assert len(set(fingerprints)) == 1
    assert fingerprints[0] != fingerprint.STOCK
    assert model_site.downloads == [0]
    assert "/api/models/me/tunes/revision/v2" in hub.requests
    assert f"{MODEL.repo}/vae/config.json" in hub.downloads
    assert not any(name.startswith(f"{MODEL.repo}/transformer") for name in hub.downloads)


def test_a_file_that_does_not_fit_is_refused_before_any_download(tiny, hub, model_site):
    save_single_file(hub.repo("me/tunes") / "flux.safetensors", "flux_dev", tiny("flux_dev") / "transformer")

    assert "fits wan21_14b" in prefetch(model_site.share(full_width_header("wan21_14b")))["error"]
    assert "fits flux_dev" in prefetch("me/tunes/flux.safetensors")["error"]
    assert "Correct its name" in prefetch("me/tunes/gone.safetensors")["error"]

    assert model_site.downloads == []
    assert not any(list(root.rglob("*.safetensors")) for root in download_roots(Settings.from_env()))


def test_the_next_job_resumes_a_broken_download(file, model_site):
    link = model_site.share(file.read_bytes())
    model_site.breaks_at = 5000
    assert "could not be downloaded" in prefetch(link)["error"]
    model_site.breaks_at = None
    model_site.downloads.clear()

    assert downloaded(link) == file.read_bytes()
    assert model_site.downloads == [5000]


def test_a_link_that_was_signed_again_or_has_expired_is_not_downloaded_again(file, model_site):
    content = file.read_bytes()
    link = model_site.share(content)
    assert downloaded(link) == downloaded(model_site.share(content, token="new")) == content
    model_site.status = 403

    assert downloaded(link) == content
    assert "needs a login" in prefetch(model_site.share(content, token="a-guess"))["error"]
    assert model_site.downloads == [0]


def test_a_file_that_was_replaced_behind_its_link_is_downloaded_again(file, model_site):
    prefetch(model_site.share(file.read_bytes()))
    retrained = file.read_bytes()[:-2] + b"\1\1"
    assert downloaded(model_site.share(retrained)) == retrained


def test_a_cached_file_is_not_quoted_for_another_model(file, model_site):
    link = model_site.share(file.read_bytes())
    prefetch(link)
    result = send({"action": "plan", "model": "qwen_image", "params": {"gpu": "H100", "model_path": link}})
    assert "and not qwen_image" in result["error"]


def test_a_link_needs_room_on_the_disk(file, model_site, monkeypatch):
    monkeypatch.setattr(disk_space, "SPARE_BYTES", 10**18)
    assert prefetch(model_site.share(file.read_bytes()))["code"] == "disk_full"
    assert model_site.downloads == []


def test_a_long_header_takes_a_second_request_and_only_the_hub_gets_the_token(file, hub, model_site):
    link = model_site.share(header_of({f"{'long.' * 50}{number}": ("F32", (1,)) for number in range(5000)}))
    hub.gated["me/tunes"] = "the-token"

    assert len(fetch_header(link, hub_token="the-token", allow_private=True).header.tensors) == 5000
    assert [headers["Authorization"] for headers in model_site.seen] == [None, None]
    gated = fetch_header("me/tunes/v1/my tune.safetensors", hub_token="the-token", allow_private=False)
    assert gated.header.file_bytes == file.stat().st_size


def test_what_a_header_cannot_prove_is_a_warning(tiny, tmp_path):
    def warnings(key, name):
        path = save_single_file(tmp_path / name, key, tiny(key) / "transformer")
        return " ".join(check_weights(MODELS[key], ModelConfig(name_or_path=str(path)), {"transformer": path}))

    assert warnings(KEY, "mine.safetensors") == ""
    assert "one of two experts" in warnings(KEY, "mine_high_noise.safetensors")


def test_experts_of_different_sizes_are_refused(tiny, tmp_path, file):
    deeper = build_model(KEY, tmp_path / "deeper", blocks=3) / "transformer"
    paths = {"transformer": file, "transformer_2": save_single_file(tmp_path / "low", KEY, deeper)}
    base = ModelConfig(name_or_path=str(file), low_noise_name_or_path=str(paths["transformer_2"]))
    with pytest.raises(JobError, match="different sizes"):
        check_weights(MODELS["wan22_14b"], base, paths)


@pytest.mark.long
def test_a_job_on_two_links_trains_and_resumes_and_leaves_no_secret(tiny, model_site, tmp_path, capfd, caplog):
    folder = tiny("wan22_14b")
    links = [
        model_site.share(save_single_file(tmp_path / name, KEY, folder / name, "scaled_fp8").read_bytes(), name)
        for name in ("transformer", "transformer_2")
    ]
    config = {"device": "cpu", "model": {"extras_name_or_path": str(folder)}}
    params = {"name": "n", "dataset_path": str(photos(tmp_path / "photos")), "resolution": 64, "sample_prompts": []}
    params |= {"model_path": links[0], "low_noise_model_path": links[1], "config": config, "store": str(tmp_path / "s")}

    first = train("wan22_14b", steps=2, **params)
    model_site.status = 403
    second = train("wan22_14b", steps=4, **params)

    assert (first.get("steps_done"), second.get("resumed_from_step")) == (2, 2), (first, second)
    assert model_site.downloads == [0, 0]
    assert "num_layers=2" in next(tmp_path.glob("s/**/README.md")).read_text()
    written = [path.read_bytes() + bytes(path) for path in tmp_path.rglob("*") if path.is_file()]
    shown = (json.dumps([first, second]) + "".join(capfd.readouterr()) + caplog.text).encode()
    assert not any(secret.encode() in content for content in (*written, shown) for secret in (TOKEN, SIGNATURE))
