"""`python -m lorapod.demo`, which writes the demo's files to ./demo and trains on them with an ordinary request."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lorapod.client.generate_command import generate_command
from lorapod.demo.request import write_demo
from lorapod.demo.sheet import before_and_after
from lorapod.formats.records import RESULT_KEY


def main() -> None:
    started_at = time.monotonic()
    os.environ.pop("LORAPOD_STORE", None)  # the demo needs no network, and its toy LoRA belongs in no store
    request = write_demo(Path())
    job_folder, result = _train(request)

    training_pictures = sorted(Path(request["params"]["dataset_path"]).glob("*.png"))
    sheet_path = job_folder / "before-and-after.png"
    before_and_after(training_pictures, job_folder, result["samples"]).save(sheet_path)

    files = {
        "Before and after:": sheet_path,
        "LoRA:": job_folder / result["loras"][0]["file"],
        "Report:": job_folder / result["report"]["file"],
    }
    sys.stdout.write(f"\nDone in {time.monotonic() - started_at:.0f} s.\n")
    for label, path in files.items():
        sys.stdout.write(f"{label:18}{path}\n")
    flags = ["--strength", "0,0.6,1", "--store", request["params"]["output_path"]]
    sys.stdout.write(f"To try the LoRA, run: {generate_command([job_folder.name], ['ohwx on ice'], flags)}\n")


def _train(request: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Send the request through the real handler. Return the new job's folder and its result."""
    output_folder = Path(request["params"]["output_path"]).absolute()
    earlier_results = set(output_folder.glob(f"*/{RESULT_KEY}"))
    handler = Path(__file__).resolve().parents[2] / "rp_handler.py"
    env = {"RUNPOD_LOG_LEVEL": "WARN"} | os.environ  # At INFO, the SDK prints the whole result in one line.
    process = subprocess.run([sys.executable, str(handler), "--test_input", json.dumps({"input": request})], env=env)
    if process.returncode:
        sys.exit(process.returncode)

    for path in set(output_folder.glob(f"*/{RESULT_KEY}")) - earlier_results:
        result = json.loads(path.read_bytes())
        if result["finished"]:
            return path.parent, result
    sys.exit("The demo was stopped before it finished.")


if __name__ == "__main__":
    main()
