import pytest

from lorapod.config.generate_request import is_about_generating, parse_generate_request
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError


def parsed(forced=None, **params):
    return parse_generate_request({"action": "generate", "params": {"prompts": ["a"]} | params}, forced or {})


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"prompts": None}, "params.prompts is missing. Set it to a list"),
        ({"prompts": []}, "params.prompts must be a list of 1 to 100"),
        ({"prompt": "a"}, "Did you mean prompts?"),
        ({"strenght": 1}, "Did you mean strength?"),
        ({"ctrl_img": "a.png"}, "Put it into a prompt"),
        ({"dtype": "fp32"}, "Move it to params.config.train.dtype."),
        ({"lora_rank": 4}, "only for training"),
        ({"config": {"model": {"quantise": True}}}, "params.config.model.quantise is not a key"),
        ({"prompts": [{"prompt": "a", "widht": 64}]}, "Did you mean width?"),
        ({"prompts": [{"prompt": "a", "ctrl_img": "ftp://a/b"}]}, "params.prompts[0].ctrl_img must be a path"),
        ({"name": "n", "loras": ["a"]}, 'add {"name": "n"} to params.loras'),
        ({"loras": [{"strength": 1}]}, "params.loras[0] must have either a source, or the name of a job."),
        ({"loras": [{"source": "a", "step": 1}]}, "which only a job has"),
        ({"step": 5}, "Set params.name"),
        ({"strength": 1}, "there is no LoRA"),
        ({"seed": [1, "x"]}, "params.seed must be a whole number"),
        ({"gpu": "H100"}, "only for the plan action"),
        ({"name": "n", "step": list(range(1, 12)), "seed": list(range(10))}, "asks for 110 pictures"),
    ],
)
def test_a_mistake_is_explained(params, words):
    with pytest.raises(JobError) as refusal:
        parsed(**params)
    assert words in str(refusal.value)


def test_single_values_become_lists_and_parse_again():
    params = parsed(prompts="a", loras="b.safetensors", strength="0.5", seed=[1, 1, 2]).params
    assert (params.loras[0].source, params.strength, params.seed) == (["b.safetensors"], [0.5], [1, 2])
    assert parsed(**params.model_dump(exclude_none=True)).params == params


def test_only_the_forced_params_that_are_not_about_training_apply():
    request = parsed({"model": "flux_dev", "max_seconds": "60", "seed": "1", "steps": "5"}, max_seconds=600)
    assert (request.named_model, request.params.max_seconds, request.params.seed) == ("flux_dev", 60, None)
    with pytest.raises(JobError, match="The worker's LORAPOD_PARAM_MAX_SECONDS must be"):
        parsed({"max_seconds": "soon"})


def test_prompts_beside_a_training_param_are_a_mistake_in_a_plan_for_training():
    assert is_about_generating({"action": "plan", "params": {"prompts": ["a"], "name": "n"}})
    training = {"action": "plan", "params": {"prompts": ["a"], "dataset_path": "photos"}}
    assert not is_about_generating(training)
    with pytest.raises(JobError, match="Did you mean sample_prompts"):
        parse_request(training, {})
