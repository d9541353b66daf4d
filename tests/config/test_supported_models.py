"""An unsupported model is the first complaint, by every route. Each job here has other mistakes too."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lorapod.client import Client, JobError, load_request
from lorapod.config.job_file import load_job
from tests.support import ROOT
from tests.support.handler import send

SDXL = "Stable Diffusion XL (SDXL) is not a supported model"
SD15 = "Stable Diffusion 1.5 is not a supported model"
SECTIONS = [
    ({"is_xl": True}, SDXL),
    ({"arch": "sdxl"}, SDXL),
    ({"name_or_path": "stabilityai/stable-diffusion-xl-base-1.0"}, SDXL),
    ({"arch": "sd15"}, SD15),
    ({"is_v2": True, "is_xl": False}, "Stable Diffusion 2 is not"),
    ({"is_v3": True}, "Stable Diffusion 3 is not"),
    ({"is_pixart": True}, "PixArt is not"),
    ({"arch": "hidream"}, "HiDream is not a supported model"),
    ({"arch": "wan21_i2v:14b480p"}, "Wan 2.1 I2V is not a supported model"),
    ({"arch": "unheard_of"}, '.arch "unheard_of" is not a supported model'),
    ({"arch": "qwen_image:layered"}, "qwen_image:2512 for Qwen-Image-2512"),
    ({"arch": "krea2:turbo"}, "Set arch to krea2 and name_or_path to krea/Krea-2-Raw"),
    ({"arch": "krea2:o_edit", "name_or_path": "krea/Krea-2-Raw"}, "Edit training on Krea 2 is not supported"),
]


def block(model):
    return {"train": {"noise_scheduler": "ddpm", "steps": -1}, "model": {"name_or_path": "mine.safetensors"} | model}


def job_file(model, name="../bad"):
    Path("job.json").write_text(json.dumps({"job": "train", "config": {"name": name, "process": [block(model)]}}))
    return Path("job.json")


def error_of(function, *arguments, **options):
    with pytest.raises(JobError) as raised:
        function(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize(("model", "says"), SECTIONS)
def test_a_model_section_is_recognised_by_every_route(model, says):
    request = {"params": {"config": block(model), "stepz": 1}}
    errors = [
        send(request)["error"],
        send(json.loads(job_file(model).read_text()))["error"],
        error_of(Client().prepare, request | {"runpod": {"spot": True}}, endpoint="abc"),
        error_of(load_request, job_file(model)),
        error_of(load_job, job_file(model, name="${UNSET}")),
    ]
    assert [error for error in errors if says not in error or "flowmatch" in error] == []


@pytest.mark.parametrize(
    ("request_", "says"),
    [
        ({"model": "SDXL", "params": {"steps": 0}}, SDXL),
        ({"action": "plan", "params": {"model": "sd-1.5", "lr": 1}}, SD15),
        ({"model": "flux_dev", "params": {"model_path": "runwayml/stable-diffusion-v1-5"}}, SD15),
        ({"model": "LTX-2.3", "colour": 1}, "LTX-2.3 is not a supported model"),
        ({"model": "unheard_of", "colour": 1}, 'model "unheard_of" is not one of'),
    ],
)
def test_a_request_names_its_model_first(request_, says):
    assert send(request_)["error"].startswith(says)


def test_a_job_file_with_only_weights():
    assert error_of(load_job, job_file({})).startswith(SD15)
    stock = {"name_or_path": "black-forest-labs/FLUX.1-dev"}
    assert error_of(load_job, job_file(stock)) == "model.arch is missing. For FLUX.1 [dev], set it to flux."
    assert "${UNSET}, which is not set" in error_of(load_job, job_file({"arch": "${UNSET}"}))


def test_a_word_in_a_path_is_no_reason_to_refuse():
    assert "needs a config.name" in error_of(load_job, job_file({"is_flux": True, "name_or_path": "me/sdxl-look"}))


def test_run_py_names_the_model():
    command = [sys.executable, ROOT / "ai-toolkit" / "run.py", job_file({"is_xl": True})]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert SDXL in done.stdout + done.stderr
