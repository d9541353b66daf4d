"""`python -m lorapod.demo`: the ordinary `train` request of test_input.json, on files made in ./demo."""

import importlib.resources
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from lorapod.settings import BUNDLED

# From scikit-image's package: file -> caption, credit
PHOTOS = {
    "astronaut.png": ("an astronaut in an orange suit beside a flag", "NASA, public domain"),
    "camera.png": ("a man behind a camera on a tripod", "Lav Varshney, CC0"),
    "chelsea.png": ("a tabby cat, close up", "Stefan van der Walt, CC0"),
    "coffee.png": ("a cup of espresso on a wooden table", "Rachel Michetti, CC0"),
    "hubble_deep_field.jpg": ("galaxies against a black sky", "NASA, public domain"),
    "rocket.jpg": ("a rocket on its launch pad at dusk", "SpaceX, public domain"),
}


def write_photos(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (caption, _) in PHOTOS.items():
        (folder / name).write_bytes((importlib.resources.files("skimage") / "data" / name).read_bytes())
        (folder / name).with_suffix(".txt").write_text(caption)
    (folder / "CREDITS.md").write_text("".join(f"- {name}: {credit}\n" for name, (_, credit) in PHOTOS.items()))


def build_model(folder: Path) -> None:
    if folder.is_dir():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "lorapod_trainer.tiny_flux", str(partial.absolute())]
    built = subprocess.run(command, cwd=BUNDLED / "ai-toolkit", env=env, capture_output=True, text=True)
    if built.returncode:
        sys.exit(f"The demo's model could not be built:\n{built.stderr}")
    partial.rename(folder)


def main() -> None:
    started = time.monotonic()
    if importlib.util.find_spec("skimage") is None:
        sys.exit("The demo's photos come with scikit-image: install lorapod with its [demo] extra.")
    request = (BUNDLED / "test_input.json").read_text()
    params = json.loads(request)["input"]["params"]
    sys.stdout.write("Preparing the photos and a small FLUX with random weights\n")
    sys.stdout.flush()
    write_photos(Path(params["dataset_path"]))
    build_model(Path(params["model_path"]))

    output = Path(params["output_path"]).absolute()
    earlier = set(output.glob("*/"))
    handler = Path(__file__).resolve().parent.parent / "rp_handler.py"
    if code := subprocess.run([sys.executable, str(handler), "--test_input", request]).returncode:
        sys.exit(code)
    for folder in set(output.glob("*/")) - earlier:
        if (lora := folder / f"{folder.name}.safetensors").exists():
            seconds = time.monotonic() - started
            sys.stdout.write(f"\nDone in {seconds:.0f} s.\nLoRA:     {lora}\nPreviews: {folder / 'samples'}\n")
            return
    sys.exit("The demo was stopped before it finished.")


if __name__ == "__main__":
    main()
