"""What a `generate` request sends, and what is refused before anything is billed. The stores are real."""

import shlex
from pathlib import Path

import pytest
import safetensors.numpy
from PIL import Image

from lorapod.cli.generate_flags import GenerateFlags, build_generate_request
from lorapod.client import Client
from lorapod.client.generate_command import generate_command
from lorapod.client.generation.file_model import possible_models
from lorapod.demo import MODEL
from lorapod.formats.safetensors_header import read_header
from tests.support.media import photo
from tests.support.terminal import cli_json, run_cli
from tests.support.toy_jobs import toy_lora, write_toy_job

ON_ENDPOINT = ["--endpoint", "abc123", "--yes"]


@pytest.fixture
def idle(laptop):
    """A computer whose RunPod has no workers. Nothing may reach it."""
    laptop.cloud.has_workers = False
    yield laptop
    assert (laptop.endpoint.accepted, laptop.cloud.pods) == ([], {})


def prepare(place, model=None, **params):
    return Client().prepare({"action": "generate", "model": model, "params": {"prompts": ["ohwx"]} | params}, **place)


def test_a_lora_argument_is_a_job_or_a_file_with_its_own_strength():
    Path("odd@1").touch()
    texts = ["my_lora", "2-a.b@0.5", r"C:\a.safetensors@-1", "a.safetensors", "https://x.test/a?v=1", "odd@1"]
    texts.append("hf://me/repo@v2/a.safetensors@.3")

    assert build_generate_request(GenerateFlags(loras=texts))["params"]["loras"] == [
        {"name": "my_lora"},
        {"name": "2-a.b", "strength": "0.5"},
        {"source": r"C:\a.safetensors", "strength": "-1"},
        {"source": "a.safetensors"},
        {"source": "https://x.test/a?v=1"},
        {"source": "odd@1"},
        {"source": "hf://me/repo@v2/a.safetensors", "strength": ".3"},
    ]


def test_a_list_may_be_repeated_and_have_spaces():
    flags = GenerateFlags(strength=["0,1", "0.6, 0.8\N{FULLWIDTH COMMA}8"], step=["250,500", "1"], seed=["1,234"])
    params = build_generate_request(flags)["params"]
    assert params["strength"] == ["0", "1", "0.6", "0.8", "8"]
    assert (params["step"], params["seed"]) == (["250", "500", "1"], ["1", "234"])


def test_mistakes_name_their_fix():
    store = write_toy_job()
    file = str(toy_lora("style"))
    for words, fix in [
        (["toy"], "lorapod generate toy --prompt"),
        (["toy"], "ohwx on a beach"),
        (["toy", "--prompt", "a", "--step", "20"], "one of these steps: 1, 2"),
        (["toy", "--prompt", "a", "--steps", "1500"], "pass --step 1500"),
        (["toy", "--prompt", "a", "--steps", "1,2"], "pass --step, with no s"),
        (["toy", "--prompt", "a", "--model", "zimage"], "trained on flux_dev"),
        (["other", "--prompt", "a"], "no job named other"),
        (["toy", "--prompt", "a", "cat"], "put the prompt in quotes"),
        (["toy", "ohwx on a beach"], "Put --prompt in front"),
        (["toy@0,8", "--prompt", "a"], "as in @0.8"),
        (["trained/toy/", "--prompt", "a"], f"give toy with --store {store}"),
        (["toy", "--prompt", "a", "--strength", "0.6,", "0.8"], "the space after it"),
        *((["toy", "--prompt", "a", "--strength", text], "with a point") for text in ("0,8", "1,25", "0,6,1")),
        *((["toy", "--prompt", "a", "--step", text], "without a comma") for text in ("1,500", "10,000")),
        ([file, "--prompt", "a", "--step", "1"], "give a job's name"),
        ([file, "--prompt", "a"], "Set --model"),
        (["missing.safetensors", "--prompt", "a"], "does not exist"),
        (["--model", "qwen_image_edit", "--prompt", "a"], "give the prompt a --control"),
    ]:
        assert fix in cli_json("generate", *words, "--store", store, code=2)["error"]


def test_a_remote_request_is_refused_before_it_is_sent(idle):
    store = write_toy_job()
    write_toy_job(name="on_volume", model_path="/runpod-volume/model")
    file = str(toy_lora("style"))
    for words, fix in [
        (["toy"], "are on this computer"),
        (["on_volume"], "this worker has none"),
        ([file, "--model", "zimage"], "for another model"),
        (["--model", "qwen_image_edit", "--control", "absent.png"], "not a file on this computer"),
    ]:
        assert fix in cli_json("generate", *words, "--prompt", "a", "--store", store, *ON_ENDPOINT, code=2)["error"]

    idle.endpoint.settings["env"]["LORAPOD_PARAM_MODEL"] = "zimage"
    failure = cli_json("generate", "toy", "--prompt", "a", "--store", store, *ON_ENDPOINT, code=2)
    assert "allows only zimage" in failure["error"]


def test_a_control_is_uploaded_without_its_metadata(idle):
    exif = Image.Exif()
    exif[0x013B] = "the photographer"
    with Image.open(photo(Path("a.png"))) as image:
        image.save("a.jpg", exif=exif)

    offer = prepare({"endpoint": "abc123"}, "qwen_image_edit", prompts=[{"prompt": "a hat", "ctrl_img": "a.jpg"}])

    ((key, path),) = offer.files.items()
    assert offer.sent["params"]["prompts"][0]["ctrl_img"] == f"store://{key}"
    assert b"photographer" in Path("a.jpg").read_bytes()
    assert b"photographer" not in path.read_bytes()


def test_a_missing_trigger_word_is_a_warning():
    store = write_toy_job()

    def is_warned(prompt):
        return any("trigger word" in text for text in prepare({}, name="toy", store=store, prompts=[prompt]).warnings)

    assert [is_warned(prompt) for prompt in ("a cat", "OHWX", "[trigger]")] == [True, False, False]


def test_a_files_metadata_tells_relatives_apart():
    tensors = safetensors.numpy.load_file(toy_lora("style"))

    def keys_for(**metadata):
        safetensors.numpy.save_file(tensors, "a.safetensors", metadata)
        return [model.key for model in possible_models(read_header(Path("a.safetensors")))]

    architecture = {"lorapod_format": "1", "modelspec.architecture": "Z-Image/lora"}
    assert keys_for(**architecture) == ["zimage_turbo", "zimage"]
    assert keys_for(**architecture, ss_sd_model_name="Tongyi-MAI/Z-Image") == ["zimage"]
    assert "zimage" not in keys_for(**{"modelspec.architecture": "Z-Image/lora"})


def test_a_command_for_pasting_keeps_text_as_text(monkeypatch):
    prompt = """it's $(a) "b" `c`; %d%"""
    monkeypatch.setattr("sys.platform", "linux")
    assert shlex.split(generate_command(["n"], [prompt])) == ["lorapod", "generate", "n", "--prompt", prompt]
    monkeypatch.setattr("sys.platform", "win32")
    assert generate_command(["n"], [prompt]) == '''lorapod generate n --prompt "it's (a) b c; d"'''


@pytest.mark.parametrize("where", ["local", "endpoint", "pod"])
@pytest.mark.long_but("endpoint")
def test_new_prompts_for_a_finished_job_point_to_generate(idle, where):
    request = idle.request(name="toy", steps=2, sample_prompts=["it's [trigger]"], trigger_word="ohwx")
    place = {"local": {}, "endpoint": {"endpoint": "abc123"}, "pod": {"pod": "H100"}}[where]
    request["params"] |= {"model_path": str(MODEL)} if where == "local" else {}
    client = Client()
    offer = client.prepare(request, **place)
    assert not any("lorapod generate" in warning for warning in offer.warnings)
    store = client.services.open_store(offer.store, "toy")
    store.put({"result.json": Path(write_toy_job(), "toy", "result.json").read_bytes()})
    store.close()

    (warning,) = [text for text in client.prepare(request, **place).warnings if "lorapod generate" in text]

    flags = {"local": [], "endpoint": ["--endpoint", "abc123"], "pod": ["--pod", "auto"]}[where]
    words = shlex.split(warning.partition("run: ")[2])
    assert words == ["lorapod", "generate", "toy", "--prompt", "it's ohwx", "--store", idle.store.url, *flags]


def test_help_tells_step_from_steps():
    assert "To choose a save, use --step" in " ".join(run_cli("generate", "--help").stdout.split())
