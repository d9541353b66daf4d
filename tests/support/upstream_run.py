"""A stand-in for the run.py of an ostris/ai-toolkit checkout. It sends no events, and only writes files.

It records what it was given in seen.json. Before its last save it runs the Python in UPSTREAM_DOES, which may use this
module's imports and globals, such as `process`, `folder` and `up` (the LoRA's B matrix).
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import yaml

text = re.sub(r"\$\{([^}]+)\}", lambda match: os.environ[match[1]], Path(sys.argv[1]).read_text())
config = yaml.safe_load(text)["config"]
process = config["process"][0]
name = config["name"]
folder = Path(process["training_folder"], name)
(folder / "samples").mkdir(parents=True, exist_ok=True)
components = sorted(path.name for path in Path(process["model"]["name_or_path"]).iterdir() if path.is_dir())
seen = {"process": process, "components": components, "cwd": str(Path.cwd()), "seed": os.environ.get("SEED")}
seen["files"] = [sorted(path.name for path in Path(entry["folder_path"]).iterdir()) for entry in process["datasets"]]
seen["gpus"] = os.environ["CUDA_VISIBLE_DEVICES"]
(folder / "seen.json").write_text(json.dumps(seen))
up = np.ones((4, 2), np.float16)
metadata = {"training_info": json.dumps({"step": process["train"]["steps"]})}
exec(os.environ.get("UPSTREAM_DOES", ""))

suffixes = ["_high_noise", "_low_noise"] if process["model"]["arch"].startswith("wan22_14b") else [""]
for suffix in suffixes:
    tensors = {"x.lora_A.weight": np.ones((2, 4), np.float16), "x.lora_B.weight": up}
    safetensors.numpy.save_file(tensors, folder / f"{name}{suffix}.safetensors", metadata)
for step in (0, process["train"]["steps"]):
    for index in range(len(process["sample"]["samples"])):
        (folder / "samples" / f"{time.time_ns() // 10**6}__{step:09d}_{index}.jpg").touch()
