"""The GPUs that a remote job is quoted for, and the cap and time limit that follow from the quote."""

import pytest

from lorapod.client import JobError
from lorapod.client.display import describe_quote, offer_rows
from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.offers.quote_range import describe_range
from lorapod.core.settings import Settings
from lorapod.formats.records import StoredAttempt
from lorapod.hardware.machine import assumed_machine
from lorapod.runpod_api.catalog import spec_of
from lorapod.runpod_api.rest import GpuType
from tests.client.fakes import A100, H100
from tests.support.cloud import QUEUE_ONLY_KEY

RTX_4090 = "NVIDIA GeForce RTX 4090"


def keep_only(cloud, *gpu_ids):
    cloud.catalog = {gpu_id: cloud.catalog[gpu_id] for gpu_id in gpu_ids}


@pytest.mark.parametrize(("env", "params"), [({"LORAPOD_MAX_SECONDS": "43140"}, {}), ({}, {"max_seconds": 43140})])
def test_the_cap_pays_for_runpods_whole_timeout_on_the_most_expensive_pool(http_world, env, params):
    http_world.endpoint.settings["env"] |= env
    http_world.endpoint.settings["gpu"] |= {"pools": ["AMPERE_80", "ADA_80_PRO"]}
    http_world.submit("endpoint", max_cost_usd=1, **params)

    hours = http_world.endpoint.accepted[0]["policy"]["executionTimeout"] / 3_600_000
    assert 0.99 < hours * 4.18 <= 1


def test_a_cap_that_pays_for_no_useful_time_is_refused(world):
    with pytest.raises(JobError, match=r"Set max_cost_usd to 0\.15 or more"):
        world.prepare("endpoint", max_cost_usd=0.1)
    assert world.prepare("endpoint", max_cost_usd=0.15).sent["params"]["max_seconds"] >= 60


@pytest.mark.parametrize("where", ["endpoint", "pod"])
def test_a_job_without_a_cap_gets_a_generous_one_that_is_no_part_of_its_identity(world, where):
    offer = world.prepare(where, max_seconds=43140)
    assert offer.has_default_cap
    assert 3 * offer.quote["usd"] + 4.39 < offer.max_cost_usd == offer.sent["params"]["max_cost_usd"] < 15
    assert offer_rows(offer)["Cap"].startswith(f"${offer.max_cost_usd:.2f} (chosen")

    world.rest.prices[H100] = 9
    repriced = world.prepare(where, max_seconds=43140)
    assert repriced.max_cost_usd > offer.max_cost_usd
    assert repriced.digest == offer.digest


def test_a_default_cap_leaves_room_beyond_what_the_job_in_the_store_has_cost(world, monkeypatch):
    fresh_cap = world.prepare("pod").max_cost_usd
    world.store.save("earlier", 2)
    earlier = StoredAttempt(id="a", job_id="earlier", updated=0, ended="cost_cap", seconds=36000, usd_per_hour=4)
    monkeypatch.setattr(world.store, "attempts", lambda: [earlier])

    assert world.prepare("pod").max_cost_usd == fresh_cap + 40
    assert world.prepare("pod", max_cost_usd=50).max_cost_usd == 50


def test_an_endpoint_whose_price_is_unknown_still_has_a_cap_and_a_timeout_within_it(http_world, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", QUEUE_ONLY_KEY)
    offer = http_world.prepare("endpoint", max_seconds=100_000)

    params = offer.sent["params"]
    assert offer.has_default_cap
    assert (params["max_seconds"] + 60) * params["usd_per_hour"] / 3600 <= offer.max_cost_usd
    assert any("assume $5.58 an hour" in warning for warning in offer.warnings)
    assert http_world.prepare("endpoint", usd_per_hour=1.5).sent["params"]["usd_per_hour"] == 1.5


def test_an_endpoints_time_limit_is_used_unless_the_model_cannot_start_in_it(http_world):
    http_world.endpoint.settings["env"]["LORAPOD_MAX_SECONDS"] = "580"
    assert http_world.prepare("endpoint").sent["params"]["max_seconds"] > 3600
    http_world.endpoint.settings["env"]["LORAPOD_MAX_SECONDS"] = "3000"
    assert http_world.prepare("endpoint").sent["params"]["max_seconds"] == 3000


def test_an_endpoints_quote_has_the_range_over_its_pools(http_world):
    http_world.endpoint.settings["gpu"] |= {"pools": ["ADA_80_PRO", "AMPERE_80"]}
    offer = http_world.prepare("endpoint", steps=2000)

    quote = offer.quote
    assert quote["seconds"] == quote["seconds_range"][0] < quote["seconds_range"][1] / 1.5
    assert quote["usd"] == quote["usd_range"][0] < quote["usd_range"][1]
    assert f"${quote['usd_range'][1]:.2f}, depending" in offer_rows(offer)["Range"]


@pytest.mark.parametrize(("seconds", "text"), [(430, "7 min"), (226, "3 min 46 s")])
def test_a_quote_and_its_range_are_rounded_alike(seconds, text):
    quote = {"seconds": seconds, "usd": None, "seconds_range": [seconds, 1000], "usd_range": None}

    assert describe_quote(quote) == f"about {text}"
    assert describe_range(quote).startswith(f"{text} to 17 min,")


def test_auto_chooses_by_the_whole_job_among_the_gpus_in_stock(http_world):
    cloud = http_world.cloud
    keep_only(cloud, "NVIDIA RTX 2000 Ada Generation", A100, H100)

    def chosen(**block):
        return http_world.prepare("pod", {"gpu": "auto"} | block, steps=4000).runpod["gpu"]

    cloud.catalog[H100]["price"]["secure"] = 3
    assert chosen() == [H100, A100]  # By the hour, the order would be the reverse.
    keep_only(cloud, A100, H100)
    cloud.only_in[H100] = ["US-KS-2"]
    assert chosen(network_volume="vol1") == [A100]
    cloud.sold_out.add(A100)
    assert chosen() == [H100]
    with pytest.raises(JobError, match="in stock in EU-RO-1"):
        chosen(network_volume="vol1")


def test_a_pods_quote_has_the_range_over_the_gpus_that_are_tried(world):
    offer = world.prepare("pod", {"gpu": [H100, A100]}, steps=2000)

    assert offer.quote["seconds"] == offer.quote["seconds_range"][0] < offer.quote["seconds_range"][1]
    assert f"${offer.quote['usd_range'][1]:.2f}, depending" in offer_rows(offer)["Range"]


def test_a_pod_asks_for_the_ram_that_its_plan_offloads_to(http_world):
    offer = http_world.prepare("pod", {"gpu": RTX_4090, "min_vcpus_per_gpu": 6})
    http_world.client().submit(offer)

    gpu = http_world.only_pod().body["gpu"]
    assert offer.plan["offloaded_blocks"]
    assert gpu["minRamPerGpu"] * 1e9 > offer.plan["estimated_host_bytes"]
    assert gpu["minVcpuCountPerGpu"] == 6
    assert http_world.prepare("pod", name="large").runpod["min_ram_per_gpu_gb"] is None


def test_a_gpu_is_never_quoted_as_a_faster_one():
    draft = TrainingDraft(Settings.from_env(), {"model": "wan21_1b"}, None, {})

    def seconds(gpu_id):
        machine = assumed_machine(spec_of(GpuType(id=gpu_id, memory=16)), 1)
        return draft.quote(machine, (None, None))["quote"]["parts"]["training"]

    slow = seconds("NVIDIA RTX 2000 Ada Generation")
    assert slow > 2 * seconds("NVIDIA RTX A6000")
    assert seconds("NVIDIA Z9") > slow
    assert seconds("NVIDIA GeForce RTX 4090 Laptop GPU") > slow
