"""What the planner makes of a LoKr, and of a LoRA's dropout."""

import pytest

from benchmarks import planner
from benchmarks.families import shapes_of
from lorapod.client.drivers.pod_volume import plan_volume
from lorapod.client.pod_options import parse_options
from lorapod.core.settings import Settings
from lorapod.models import MODELS
from lorapod.planning.shared_cache import compile_cache
from tests.planning.test_planner import plan, workload

LOKR = {"type": "lokr"}


@pytest.mark.long_but("default")
@pytest.mark.parametrize(
    ("key", "network", "train"),
    [
        ("wan21_1b", LOKR, {"batch_size": 4}),
        ("flux_dev", LOKR | {"lokr_factor": 4}, {"batch_size": 6, "gradient_checkpointing": True}),
        ("qwen_image", LOKR | {"lokr_full_rank": False}, {"batch_size": 3, "gradient_checkpointing": False}),
        ("flux_dev", {"dropout": 0.1, "linear": 128}, {"batch_size": 2}),
    ],
    ids=["default", "large", "low_rank", "dropout"],
)
def test_the_peak_of_training_is_within_a_tenth_and_never_under(key, network, train):
    sections = {"network": network, "train": train, "datasets": {"resolution": 944}}
    case = planner.Case(MODELS[key], 24, (1900, 1300), 1, sections, shapes_of(MODELS[key]).SHALLOW_CONFIG)
    fit = planner.plan_case(case)
    traced = planner.trace_case(case, fit)
    assert list(planner.misses(case, fit, traced)) == [], planner.report(case, fit, traced)
    assert fit.plan.estimated_peak_bytes["training"] < 1.1 * traced.peaks["training"], planner.report(case, fit, traced)


def test_each_adapter_with_other_graphs_has_its_own_compile_cache():
    networks = [{}, {"dropout": 0.1}, LOKR, LOKR | {"lokr_factor": 8}, LOKR | {"lokr_full_rank": False}]
    chosen = plan()
    caches = {compile_cache(Settings.from_env(), workload(network=network), chosen) for network in networks}
    assert len(caches) == len(networks)


def test_a_lokr_takes_longer_and_its_ignored_dropout_does_not_cost_its_cuda_graphs():
    lokr = plan(network=LOKR | {"dropout": 0.1}, model={"cuda_graphs": True})
    assert lokr.estimated_seconds_per_step > plan(model={"cuda_graphs": True}).estimated_seconds_per_step
    assert any(bucket.cuda_graph for bucket in lokr.buckets)
    assert not lokr.keeps_mlp_output


def test_a_pods_volume_grows_with_a_large_lokr():
    large = {"network_type": "lokr", "config": {"network": {"lokr_factor": "4"}}}
    usual, larger = (plan_volume(parse_options({}), {"model": "flux_dev", "params": each}) for each in ({}, large))
    assert larger.gb > 1.5 * usual.gb
