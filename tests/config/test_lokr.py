import pytest

from lorapod.config.job_file import parse_process
from lorapod.config.lokr import lokr_shape
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.schema import NetworkConfig
from lorapod.models import MODELS


@pytest.mark.parametrize(
    ("keys", "shapes"),
    [
        ({}, [(96, 48), (128, 64)]),
        ({"lokr_factor": 8, "linear": 4}, [(8, 8), (1536, 384)]),
        ({"lokr_factor": 7}, [(6, 6), (2048, 512)]),
        ({"lokr_full_rank": False, "linear": 63}, [(96, 48), (128, 63), (63, 64)]),
        ({"lokr_full_rank": False, "linear": 64}, [(96, 48), (128, 64)]),
    ],
)
def test_the_shapes_for_an_mlps_first_layer(keys, shapes):
    assert list(lokr_shape(NetworkConfig(type="lokr", **keys), 12288, 3072).matrices.values()) == shapes


@pytest.mark.parametrize(
    ("params", "is_lokr", "has_rank"),
    [
        ({}, False, True),
        ({"network_type": "lokr"}, True, False),
        ({"network_type": "lokr", "lora_rank": 8}, True, True),
        ({"lora_rank": 8, "config": {"network": {"type": "lokr"}}}, True, True),
        ({"config": {"network": {"type": "lokr", "linear": 8}}}, True, False),
        ({"network_type": "lora", "config": {"network": {"type": "lokr"}}}, False, True),
    ],
)
def test_a_lokr_has_full_rank_unless_the_request_gives_a_rank(params, is_lokr, has_rank):
    network = parse_process(merge_params(load_preset(MODELS["flux_dev"]), Params(**params))).network
    assert (network.is_lokr, network.has_rank) == (is_lokr, has_rank)


@pytest.mark.parametrize(
    ("params", "factor"),
    [
        ({"network_type": "lokr"}, 16),
        ({"network_type": "lokr", "config": {"network": {"lokr_factor": -1}}}, -1),
        ({"config": {"network": {"type": "lokr"}}}, -1),
    ],
)
def test_the_param_has_its_own_default_factor_and_a_job_file_keeps_upstreams(params, factor):
    network = parse_process(merge_params(load_preset(MODELS["flux_dev"]), Params(**params))).network
    assert network.lokr_factor == factor
