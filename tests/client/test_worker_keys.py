"""Which keys a worker gets, and who has asked for W&B and Discord."""

import asyncio
import os
from pathlib import Path

import pytest

from lorapod.client import JobError
from lorapod.client.display import offer_rows
from lorapod.client.home import read_env_files
from lorapod.core import consent
from lorapod.core.settings import Settings
from lorapod.worker.context import Context
from lorapod.worker.train.notifications import Notifications
from tests.support.discord import Discord
from tests.support.hub import READ_TOKEN, WRITE_TOKEN
from tests.support.terminal import cli_json
from tests.support.toy_jobs import toy_lora

SECRETS = {
    "HF_TOKEN": WRITE_TOKEN,
    "AWS_ACCESS_KEY_ID": "the-key-id",
    "WANDB_API_KEY": "the-wandb-key",
    "DISCORD_WEBHOOK_URL": "the-discord-webhook",
}
ON_VOLUME = {"store": "/runpod-volume/loras"}
VOLUME = {"network_volume": "vol1"}
FLUX = "black-forest-labs/FLUX.1-dev"


@pytest.fixture(autouse=True)
def _every_key_is_in_the_shell(monkeypatch):
    for name, value in (SECRETS | {"AWS_SECRET_ACCESS_KEY": "the-aws-secret"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("params", "env", "expected"),
    [
        (ON_VOLUME | {"default_caption": "s3://a hf://b/c"}, {}, []),
        ({"store": "s3://loras"}, {}, ["AWS_ACCESS_KEY_ID"]),
        ({"dataset_path": "s3://photos/me"}, {}, ["HF_TOKEN", "AWS_ACCESS_KEY_ID"]),
        (ON_VOLUME | {"dataset_path": "hf://me/photos"}, {}, ["HF_TOKEN"]),
        (ON_VOLUME | {"model_path": "/runpod-volume/model"}, {}, []),
        (ON_VOLUME, {"LORAPOD_PARAM_MODEL_PATH": "me/private"}, ["HF_TOKEN"]),
        (ON_VOLUME | {"config": {"save": {"push_to_hub": True, "hf_repo_id": "me/lora"}}}, {}, ["HF_TOKEN"]),
        (ON_VOLUME | {"use_discord": True}, {}, ["DISCORD_WEBHOOK_URL"]),
        ({}, {"HF_TOKEN": "a-narrow-token"}, []),
    ],
)
def test_a_pod_gets_the_keys_that_its_offer_lists_and_no_other(world, params, env, expected):
    offer = world.prepare("pod", VOLUME | {"env": env}, **params)
    world.client().submit(offer)

    (body,) = world.rest.bodies
    assert list(offer.keys) == expected
    assert [name for name, value in SECRETS.items() if value in body["env"].values()] == expected
    shown = offer_rows(offer)["Keys sent"]
    assert all(name in shown for name in expected)
    assert not any(value in shown + repr(offer) for value in SECRETS.values())


def test_the_flags_ask_for_the_services_and_an_unused_key_is_explained(world):
    plan = ["plan", *world.train_command("pod")[1:]]
    unasked = cli_json(*plan)
    assert unasked["keys"] == {"HF_TOKEN": "to write to the store"}
    assert sum("the job does not ask for it" in warning for warning in unasked["warnings"]) == 2
    assert list(cli_json(*plan, "--wandb", "--discord")["keys"]) == ["HF_TOKEN", "WANDB_API_KEY", "DISCORD_WEBHOOK_URL"]


def test_keys_go_with_an_endpoints_job_only_if_its_worker_will_use_them(http_world):
    assert list(http_world.prepare("endpoint", store="s3://loras").keys) == ["AWS_ACCESS_KEY_ID"]
    http_world.endpoint.settings["env"]["LORAPOD_PARAM_STORE"] = "s3://forced"
    offer = http_world.prepare("endpoint", store="s3://loras")
    http_world.client().submit(offer)

    assert offer.keys == {}
    assert "s3Config" not in http_world.endpoint.accepted[0]


@pytest.mark.parametrize(
    ("env", "requested", "is_sent"),
    [
        ({}, None, False),
        ({"RUNPOD_ENDPOINT_ID": "abc123", "RUNPOD_POD_ID": "my-own-pod"}, None, False),
        ({"LORAPOD_SEND_TO": "wandb"}, None, False),
        ({"LORAPOD_SEND_TO": "wandb, Discord"}, None, True),
        ({}, True, True),
        ({"RUNPOD_WEBHOOK_GET_JOB": "set"}, None, True),
        ({"LORAPOD_POD_ORDER": "{}"}, None, True),
        ({"RUNPOD_WEBHOOK_GET_JOB": "set"}, False, False),
    ],
)
def test_a_worker_posts_to_discord_only_if_that_was_asked_for(env, requested, is_sent):
    with Discord() as discord:
        os.environ.update(env, DISCORD_WEBHOOK_URL=discord.webhook)
        notifications = Notifications("n", "flux_dev", Context(settings=Settings.from_env(), job_id="id"), requested)
        asyncio.run(notifications.tell_failure(JobError("trainer", "It failed.")))
    assert bool(discord.messages) == is_sent


def test_only_lorapods_own_env_file_asks_and_only_for_its_own_account(monkeypatch):
    monkeypatch.delenv("DISCORD_WEBHOOK_URL")
    monkeypatch.setenv("WANDB_ENTITY", "the-employer")
    Path(".env").write_text("DISCORD_WEBHOOK_URL=another-programs\nLORAPOD_HOME=state")
    Path("state").mkdir()
    Path("state/.env").write_text("WANDB_API_KEY=my-own")
    read_env_files()

    assert consent.DISCORD.key_if_asked_for(None) == ""
    assert consent.WANDB.key_if_asked_for(None) == "my-own"
    assert "WANDB_ENTITY" not in os.environ


@pytest.fixture
def closed_hub(hub, monkeypatch):
    """A Hub whose gated repos are open to a token that this computer does not use."""
    for repo in (FLUX, "them/gated"):
        hub.repo(repo).mkdir(parents=True)
        hub.gated[repo] = WRITE_TOKEN
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    return hub


def prepare_flux(world, runpod=None, **place):
    return world.client().prepare(world.request(runpod) | {"model": "flux_dev"}, **place)


def test_no_pod_is_rented_for_a_gated_model_that_is_closed_to_the_pods_token(world, closed_hub):
    with pytest.raises(JobError, match=f"{FLUX} is gated.*Accept its terms") as caught:
        prepare_flux(world, pod="H100")
    assert caught.value.code == "weights"

    assert any("unless the network volume" in text for text in prepare_flux(world, VOLUME, pod="H100").warnings)
    for token in (WRITE_TOKEN, "{{ RUNPOD_SECRET_hf }}"):
        assert not any(
            "gated" in text for text in prepare_flux(world, {"env": {"HF_TOKEN": token}}, pod="H100").warnings
        )


@pytest.mark.parametrize(
    ("where", "params", "cause"),
    [
        ("pod", {"model_path": "me/misspelt"}, "me/misspelt does not exist"),
        ("pod", {"config": {"model": {"assistant_lora_path": "them/gated/a.safetensors"}}}, "them/gated is gated"),
        ("endpoint", {"dataset_path": "hf://me/misspelt/train"}, "me/misspelt does not exist"),
        (
            "endpoint",
            {"config": {"network": {"pretrained_lora_path": "hf://them/gated/a.safetensors"}}},
            "them/gated is gated.*--key HF_TOKEN",
        ),
    ],
)
def test_any_download_that_is_sure_to_be_refused_ends_the_job_early(http_world, closed_hub, where, params, cause):
    http_world.endpoint.settings["env"]["HF_ENDPOINT"] = closed_hub.url
    with pytest.raises(JobError, match=cause):
        http_world.prepare(where, **params)


def test_an_endpoint_is_only_warned_about_weights_because_it_may_have_them_cached(http_world, closed_hub):
    http_world.endpoint.settings["env"]["HF_ENDPOINT"] = closed_hub.url
    warnings = prepare_flux(http_world, endpoint="abc123").warnings
    assert any(f"{FLUX} is gated" in warning and "cached model" in warning for warning in warnings)


def test_no_pod_is_rented_for_a_repo_that_holds_a_siblings_weights(world, hub):
    config = hub.repo("me/tuned") / "transformer" / "config.json"
    config.parent.mkdir(parents=True)
    config.write_text('{"zero_cond_t": true}')
    request = world.request(model_path="me/tuned") | {"model": "qwen_image"}
    with pytest.raises(JobError, match="holds the weights of Qwen-Image-Edit-2511"):
        world.client().prepare(request, pod="H100")


def prepare_generation(world, model, **params):
    params = {"prompts": ["a cat"], "store": "hf://me/loras"} | params
    return world.client().prepare({"action": "generate", "model": model, "params": params}, pod="H100")


@pytest.mark.parametrize(
    ("model", "params", "cause"),
    [
        ("flux_dev", {}, f"{FLUX} is gated"),
        ("zimage", {"model_path": "me/misspelt"}, "me/misspelt does not exist"),
        ("zimage", {"loras": ["them/gated/a.safetensors"]}, "them/gated is gated"),
    ],
)
def test_no_pod_is_rented_to_generate_with_files_that_it_cannot_download(world, closed_hub, model, params, cause):
    with pytest.raises(JobError, match=cause):
        prepare_generation(world, model, **params)


def test_a_hub_lora_is_checked_by_its_header_and_a_generating_pod_gets_no_trackers_key(world, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    monkeypatch.setenv("WANDB_API_KEY", "my-own")
    monkeypatch.setenv(consent.VARIABLE, "wandb")
    hub.repo("them/style").mkdir(parents=True)
    toy_lora("style").rename(hub.repo("them/style") / "a.safetensors")

    with pytest.raises(JobError, match="for another model"):
        prepare_generation(world, "zimage", loras=["them/style/a.safetensors"])
    assert list(prepare_generation(world, "zimage").keys) == ["HF_TOKEN"]
