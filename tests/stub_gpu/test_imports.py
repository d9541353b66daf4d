"""GPU machines may lack the packages that only the worker and its tests need."""

import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.stub_gpu


def run_without(packages, code):
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
    return subprocess.run([sys.executable, "-c", f"{hide}; {code}"], cwd=ROOT, capture_output=True, text=True)


def test_the_stub_gpu_can_be_imported_without_torch():
    ended = run_without(["torch", "av", "runpod"], "import tests.support.stub_gpu")

    assert ended.returncode == 0, ended.stderr


def test_the_gpu_tests_and_the_gpu_benchmark_need_no_av_runpod_or_moto():
    arguments = ["--collect-only", "-m", "gpu", "tests/trainer/transforms/test_cuda.py", "tests/trainer/test_cuda.py"]

    ended = run_without(
        ["av", "runpod", "moto"], f"import benchmarks.gpu, pytest; sys.exit(pytest.main({arguments!r}))"
    )

    assert ended.returncode == 0, ended.stdout + ended.stderr
