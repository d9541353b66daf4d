"""What a client or a worker learns from a starting LoRA's header, before any weights are there."""

import asyncio
import shutil
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from lorapod.cli.flags import RequestFlags
from lorapod.cli.request import build_request
from lorapod.config.request import Params
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.formats.peft_config import PeftConfig, header_with_config, peft_config_of
from lorapod.models import MODELS
from lorapod.preflight.starting_lora import with_starting_lora
from lorapod.preflight.validate import check_request
from lorapod.sources.lora import LoraFetchTask, fetch_loras
from tests.support.handler import send
from tests.support.lora_headers import FLUX_LAYER, WAN_LAYER, lokr, lora, save
from tests.support.server import Server
from tests.support.tasks import use_hub_here

OTHER = "lora_unet_double_blocks_1_img_attn_proj"
WAN = lora(WAN_LAYER, 8, 5120, 5120)


def checked(key="flux_dev", *, runs_elsewhere=False, **params):
    settings = Settings.from_env()
    job = check_request(settings, MODELS[key], Params(**params), "n", Redactor())
    folder = Path("fetched").absolute()
    return asyncio.run(with_starting_lora(settings, job, folder, asyncio.Event(), runs_elsewhere=runs_elsewhere))


def from_file(shapes, key="flux_dev", **params):
    return checked(key, from_lora=save("a.safetensors", shapes), **params)


def network(**keys):
    return {"config": {"network": keys}}


@pytest.fixture
def files_url():
    with Server(SimpleHTTPRequestHandler) as server:
        yield server.url


@pytest.mark.parametrize(
    ("shapes", "params", "rank"),
    [
        (lora(rank=8), {}, 8),
        (lora(rank=64), {}, 64),
        (lora(rank=8), {"lora_rank": 12}, 12),
        (lora(rank=8), network(rank=12), 12),
        (lora(rank=2) | lora(OTHER, 24), {}, 24),
        (lora(rank=2) | lora("lora_unet_img_in", 64, width=64), {}, 2),
        (lora(rank=2) | lora(OTHER, 24), network(network_kwargs={"ignore_if_contains": ["blocks.1."]}), 2),
    ],
)
def test_the_rank_is_the_highest_among_the_trained_layers_unless_it_is_given(shapes, params, rank):
    job, warnings = from_file(shapes, **params)
    assert (job.process.network.lora_rank, job.process.network.lora_alpha) == (rank, rank)
    assert warnings + job.warnings == []


def test_an_alpha_is_compared_with_the_files_rank():
    assert from_file(lora(rank=8), lora_alpha=8)[0].warnings == []
    assert "differs from the rank 8" in from_file(lora(rank=8), lora_alpha=16)[0].warnings[0]


@pytest.mark.parametrize(("file_rank", "rank"), [(8, 16), (64, 64)])
def test_pretrained_lora_path_raises_the_presets_rank_but_never_lowers_it(file_rank, rank):
    job, _ = checked(**network(pretrained_lora_path=save("a.safetensors", lora(rank=file_rank))))
    assert job.process.network.lora_rank == rank


@pytest.mark.parametrize(
    ("shapes", "params", "factor", "rank"),
    [
        (lokr(factor=8), {}, 8, None),
        (lokr(factor=8), {"network_type": "lokr"}, 8, None),
        (lokr(factor=48), {}, -1, None),
        (lokr(factor=4, rank=6), {}, 4, 6),
        (lokr(factor=4, rank=6), {"lora_rank": 9}, 4, 9),
        (lokr(factor=4, rank=6) | lokr(OTHER, 4), {}, 4, None),
    ],
)
def test_the_kind_and_factor_follow_a_lokr(shapes, params, factor, rank):
    job, _ = from_file(shapes, **params)
    found = job.process.network
    assert (found.type, found.lokr_factor, found.lora_rank if found.has_rank else None) == ("lokr", factor, rank)
    sent_on, _ = checked(**job.params.model_dump())
    assert sent_on.process.network == found


@pytest.mark.parametrize(
    ("shapes", "params", "says"),
    [
        (lora(rank=32), {"lora_rank": 16}, "has rank 32, but this job has rank 16. Set lora_rank to 32"),
        (lora(rank=1025), {}, "at most 1024"),
        (lora(), {"network_type": "lokr"}, "Set network_type to lora"),
        (lokr(), {"network_type": "lora"}, "Set network_type to lokr"),
        (lokr(), network(lokr_factor=16), "Set network.lokr_factor to 8"),
        (lokr(), {"lora_rank": 4}, "has layers of full rank"),
        (lokr() | lokr(OTHER, 4), {}, "different factors"),
        (lokr() | lora(OTHER), {}, "both LoRA and LoKr"),
        (lokr("lora_unet_double_blocks_0_img_attn_qkv", height=9216), {}, "Kronecker product"),
        (lora() | {f"{FLUX_LAYER}.dora_scale": (3072, 1)}, {}, "is a DoRA"),
        (lora() | {f"{FLUX_LAYER}.lora_magnitude_vector.weight": (3072,)}, {}, "is a DoRA"),
        ({f"{FLUX_LAYER}.hada_w1_a": (3072, 4), f"{FLUX_LAYER}.alpha": ()}, {}, "is a LoHa"),
        (lora() | {f"{FLUX_LAYER}.diff_b": (3072,)}, {}, "biases or norms"),
        (lora() | {f"{FLUX_LAYER}.lora_B.bias": (3072,)}, {}, "biases or norms"),
        (lora() | {"diffusion_model.single_blocks.0.norm.key_norm.diff": (128,)}, {}, "biases or norms"),
        ({"img_in.weight": (3072, 64), "img_in.bias": (3072,)}, {}, "A whole model goes in model_path"),
        ({f"{FLUX_LAYER}.lora_down.weight": (4, 3072)}, {}, "do not belong together"),
        (WAN, {}, "it has the layers of .*wan.*, but the model is flux_dev"),
        (lora("transformer.transformer_blocks.59.attn.to_q"), {}, "it has the layers of qwen_image"),
        (lora() | lora("lora_unet_single_blocks_0_linear1", height=27648), {}, "layers of flux2_klein_4b,"),
        (lora("lora_unet_input_blocks_4_1_proj_in", 4, 640, 640), {}, "has no layer of FLUX"),
        (lora("lora_te1_text_model_encoder_layers_0_mlp_fc1"), {}, "only changes a text encoder"),
        (lora(height=64, width=64), {}, "is for a model of other sizes"),
        ({}, {}, "is no LoRA"),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused_by_its_cause(shapes, params, says):
    with pytest.raises(JobError, match=says):
        from_file(shapes, **params)


def test_a_truncated_or_quantised_file_is_refused():
    path = Path(save("a.safetensors", lora()))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(JobError, match="is truncated"):
        checked(from_lora=str(path))
    with pytest.raises(JobError, match="quantised to integers"):
        checked(from_lora=save(path, lora(), dtype=np.int8))


def test_a_fine_tune_that_is_not_here_rules_out_only_another_known_model():
    from_file(lora(height=64, width=64), model_path="me/fine-tune")
    with pytest.raises(JobError, match="layers of wan21_1b"):
        from_file(lora(WAN_LAYER, 8, 1536, 1536), "wan21_14b", model_path="me/fine-tune")


@pytest.mark.parametrize(
    ("key", "shapes", "says"),
    [
        ("flux_dev", lora() | lora("lora_te1_text_model_encoder_layers_0_mlp_fc1", 64), "also changes a text encoder"),
        ("flux_dev", lora() | lora("transformer.transformer_blocks.0.attn.to_out.0"), "under other names"),
        ("wan21_14b", WAN | lora("diffusion_model.blocks.0.cross_attn.k_img"), "k_img, will be left out"),
        ("wan22_14b", WAN, "Both experts start from a.safetensors"),
    ],
)
def test_what_is_left_out_or_assumed_gets_a_warning(key, shapes, says):
    job, (warning,) = from_file(shapes, key)
    assert says in warning
    assert job.process.network.lora_rank == 8


@pytest.mark.parametrize("name", ["a_{}_noise", "A-{}", "a{}Noise-v2", "{}_noise_model"])
def test_one_file_of_a_pair_finds_the_other_and_the_order_does_not_matter(name):
    words = {"A-{}": ("HIGH", "LOW"), "a{}Noise-v2": ("High", "Low")}.get(name, ("high", "low"))
    high, low = (str(Path(f"{name.format(word)}.safetensors").absolute()) for word in words)
    save(high, WAN)
    with pytest.raises(JobError, match=r"does not exist.*listed twice"):
        checked("wan22_14b", from_lora=high)
    save(low, lora(WAN_LAYER, 12, 5120, 5120))
    for given in (high, low, [low, high]):
        job, warnings = checked("wan22_14b", from_lora=given)
        assert (job.process.network.pretrained_lora_path, job.process.network.lora_rank) == ([high, low], 12)
        assert warnings == []


def test_one_link_of_a_pair_and_a_file_of_one_expert_are_refused():
    link = "hf://me/loras/a_high_noise.safetensors"
    with pytest.raises(JobError, match="Give both files"):
        checked("wan22_14b", from_lora=link)
    with pytest.raises(JobError, match="List both links"):
        checked("wan22_14b", **network(pretrained_lora_path=link))
    with pytest.raises(JobError, match="no layers for the low-noise expert"):
        from_file(lora("diffusion_model.transformer_1.blocks.0.self_attn.q", 8, 5120, 5120), "wan22_14b")


def test_diffusers_names_of_two_experts_in_one_file():
    high = lora("transformer.blocks.0.attn1.to_q", 4, 5120, 5120)
    low = lora("transformer_2.blocks.0.attn1.to_q", 6, 5120, 5120)
    job, warnings = from_file(high | low, "wan22_14b")
    assert (job.process.network.lora_rank, warnings) == (6, [])
    assert "such as transformer_2.blocks" in from_file(high | low, "wan21_14b")[1][0]


def test_a_link_is_checked_without_a_download_under_the_usual_guard(files_url, monkeypatch):
    link = f"{files_url}/{save('a.safetensors', lora(rank=40))}?signature=s3cret"
    with pytest.raises(JobError, match="private or link-local") as refusal:
        checked(from_lora=link)
    _, (warning,) = checked(from_lora=link, runs_elsewhere=True)
    assert "the quote assumes rank 16" in warning
    assert "s3cret" not in f"{warning} {refusal.value}"

    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    assert checked(from_lora=link)[0].process.network.lora_rank == 40
    assert not Path("fetched").exists()
    with pytest.raises(JobError, match="leads to no file"):
        checked(from_lora=f"{files_url}/b.safetensors", runs_elsewhere=True)


@pytest.mark.parametrize(
    "source",
    [
        "me/loras/a.safetensors",
        "hf://me/loras/a.safetensors",
        "https://huggingface.co/me/loras/blob/main/a.safetensors",
    ],
)
def test_a_hub_file_has_several_names(hub, source):
    hub.repo("me/loras").mkdir(parents=True)
    shutil.move(save("a.safetensors", lora(rank=40)), hub.repo("me/loras"))
    found = checked(from_lora=source)[0].process.network
    assert (found.pretrained_lora_path, found.lora_rank) == (["hf://me/loras/a.safetensors"], 40)


def test_pefts_config_is_downloaded_with_its_lora_if_the_repo_has_one(hub, monkeypatch, tmp_path):
    use_hub_here(monkeypatch, hub.url)
    links = []
    for repo in ("me/with", "me/without"):
        hub.repo(repo).mkdir(parents=True)
        save(hub.repo(repo) / "adapter_model.safetensors", lora())
        links.append(f"hf://{repo}/adapter_model.safetensors")
    (hub.repo("me/with") / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 3}')

    paths = fetch_loras(LoraFetchTask(links=links, folder=tmp_path / "fetched"))

    configs = [peft_config_of("", header_with_config(path).metadata) for path in paths]
    assert configs == [PeftConfig(r=8, lora_alpha=3), None]


def test_the_flag_gives_the_param_and_a_signed_link_is_not_taken_for_a_leaked_secret(monkeypatch):
    token = "hf_" + "t0ken" * 7
    monkeypatch.setenv("HF_TOKEN", token)
    params = build_request(RequestFlags(from_lora=[f"s3://bucket/a.safetensors?key={token}"]))["params"]
    job = check_request(Settings.from_env(), MODELS["flux_dev"], Params(**params), "n", Redactor())
    assert job.process.network.pretrained_lora_path == params["from_lora"]


def test_a_mistyped_path_is_not_taken_for_a_hub_file_and_allowed_roots_apply(monkeypatch):
    Path("output").mkdir()
    with pytest.raises(JobError, match="does not exist"):
        checked(from_lora="output/n/typo.safetensors")
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", str(Path("output").absolute()))
    with pytest.raises(JobError, match=r"a\.safetensors is outside the folders"):
        from_file(lora())


def test_the_quote_is_for_the_files_rank():
    def plan(**params):
        return send({"action": "plan", "model": "flux_dev", "params": {"gpu": "H100", **params}})["plan"]

    assert plan(from_lora=save("a.safetensors", lora(rank=256))) == plan(lora_rank=256) != plan()


def test_a_swapped_pair_in_a_job_file_is_refused():
    pair = [save(f"a_{level}_noise.safetensors", WAN) for level in ("low", "high")]
    with pytest.raises(JobError, match="lists the low-noise file first"):
        checked("wan22_14b", **network(pretrained_lora_path=pair))
    job, _ = checked("wan22_14b", **network(pretrained_lora_path=pair[::-1]))
    assert [Path(path).name for path in job.process.network.pretrained_lora_path] == pair[::-1]


def test_an_empty_peft_config_is_refused_and_not_taken_for_a_scale_of_one():
    path = save("adapter_model.safetensors", lora())
    Path("adapter_config.json").touch()
    with pytest.raises(JobError, match="PEFT config that is not valid"):
        checked(from_lora=path)
