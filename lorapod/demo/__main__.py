"""`python -m lorapod.demo`: the ordinary `train` request of test_input.json, on files made in ./demo."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lorapod.demo.request import write_demo
from lorapod.demo.sheet import before_and_after
from lorapod.formats.records import RESULT


def main() -> None:
    started, request = time.monotonic(), write_demo(Path())
    pictures = Path(request["params"]["dataset_path"])
    folder, result = _train(json.dumps({"input": request}), Path(request["params"]["output_path"]).absolute())
    sheet = folder / "before-and-after.png"
    before_and_after(sorted(pictures.glob("*.png")), folder, result["samples"]).save(sheet)
    files = {"Sheet": sheet, "LoRA": folder / result["loras"][0]["file"], "Report": folder / result["report"]["file"]}
    sys.stdout.write(f"\nDone in {time.monotonic() - started:.0f} s.\n")
    sys.stdout.writelines(f"{label + ':':8}{path}\n" for label, path in files.items())


def _train(request: str, output: Path) -> tuple[Path, dict[str, Any]]:
    """The new job's folder, and its result."""
    earlier = set(output.glob(f"*/{RESULT}"))
    handler = Path(__file__).resolve().parents[2] / "rp_handler.py"
    if code := subprocess.run([sys.executable, str(handler), "--test_input", request]).returncode:
        sys.exit(code)
    for path in set(output.glob(f"*/{RESULT}")) - earlier:
        if (result := json.loads(path.read_bytes()))["finished"]:
            return path.parent, result
    sys.exit("The demo was stopped before it finished.")


if __name__ == "__main__":
    main()
