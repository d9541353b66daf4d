"""`python -m tools.lock`, which writes the lock files in lorapod/bootstrap/locks/ from pyproject.toml.

A pin stays as it is while pyproject.toml allows it. Arguments go to `uv pip compile`, such as `--upgrade-package peft`.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
LOCKS = ROOT / "lorapod" / "bootstrap" / "locks"
_WORKER_EXTRAS = ["worker", "console"]  # The RunPod SDK needs the console's packages anyway.
_TRAINER_EXTRAS = ["train", "tensorboard", "wandb"]
_HEADER = "# Written by `python -m tools.lock`. Do not edit.\n"
_OPTIONS = ["--universal", "--python-version", "3.11", "--only-binary=:all:", "--no-header", "--no-annotate", "--quiet"]


def main(arguments: list[str]) -> None:
    # The worker and the trainer are resolved together first, because the image has both in one environment.
    pins = _resolve([*_WORKER_EXTRAS, *_TRAINER_EXTRAS], _old_pins("worker") + _old_pins("trainer"), arguments)
    for name, extras in {"worker": _WORKER_EXTRAS, "trainer": _TRAINER_EXTRAS}.items():
        lock = _resolve(extras, pins, ["--generate-hashes"])
        (LOCKS / f"{name}.txt").write_text(_HEADER + lock)


def _old_pins(name: str) -> str:
    return "".join(f"{pin}\n" for pin in re.findall(r"^\S+==\S+", (LOCKS / f"{name}.txt").read_text(), re.MULTILINE))


def _resolve(extras: list[str], preferred_pins: str, arguments: list[str]) -> str:
    """Return the pins of the plain dependencies and some extras. uv prefers those that its output file holds."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "pins.txt")
        output.write_text(preferred_pins)
        command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--output-file", str(output), *_OPTIONS]
        extra_flags = [f"--extra={extra}" for extra in extras]
        subprocess.run([*command, *extra_flags, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        return output.read_text()


if __name__ == "__main__":
    main(sys.argv[1:])
