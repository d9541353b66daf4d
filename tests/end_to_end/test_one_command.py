"""The README's command, with the real trainer on a tiny model that the stand-in's image puts in FLUX's place."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.media import photo
from tests.support.stock import load_pipeline


@pytest.fixture(scope="session")
def phone_photos(tmp_path_factory):
    folder, grain = (
        tmp_path_factory.mktemp("phone"),
        np.random.default_rng(0).integers(-15, 16, (3000, 4000, 3), np.int8),
    )
    for number in range(20):
        with Image.open(photo(folder / "small.bmp", (400, 300), number)) as small:
            pixels = np.asarray(small.rotate(number).resize((4000, 3000)), np.int16) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"IMG_{number}.jpg", quality=93)
    (folder / "small.bmp").unlink()
    return folder


@pytest.mark.long_but("hf-where0")
@pytest.mark.parametrize(
    ("laptop", "where"), [("hf", ["--endpoint", "abc123"]), ("s3", ["--pod", "H100"])], indirect=["laptop"]
)
def test_twenty_phone_photos_become_a_lora_that_loads(laptop, where, phone_photos, tiny, monkeypatch):
    (laptop.folder / "photos").rename(laptop.folder / "others")
    (laptop.folder / "photos").symlink_to(phone_photos)
    assert min(path.stat().st_size for path in phone_photos.iterdir()) >= 4e6
    small = {"MODEL_PATH": str(tiny("flux_dev")), "RESOLUTION": "64", "STEPS": "4", "SAMPLE_PROMPTS": "[]"}
    laptop.cloud.image_env = {f"LORAPOD_PARAM_{key}": value for key, value in small.items()}
    laptop.cloud.image_env |= {"FOREIGN_FOLDER": str(laptop.folder)}
    if laptop.store.kind == "hf":
        monkeypatch.delenv("LORAPOD_STORE")

    command = ["train", "--model", "flux_dev", "--dataset", "./photos", "--trigger-word", "ohwx", *where]
    done = laptop.run(*command, "--max-cost-usd", "1", typed="y\n")

    before, after = done.stderr.split("Start? [y/N]")
    assert "20 items" in before
    assert "Quote" in before
    assert "$1.00" in before
    assert ("hf://me/lorapod-loras (no store was set" in before) == (laptop.store.kind == "hf")
    assert "step " in after
    (folder,) = Path("output").iterdir()
    result = json.loads((folder / "result.json").read_text())
    (lora,) = result["loras"]
    assert (result["finished"], result["dataset"]["count"]) == (True, 20)
    assert lora["path"] in done.stdout
    assert hashlib.sha256(Path(lora["path"]).read_bytes()).hexdigest() == lora["sha256"]
    assert "ohwx" in (folder / "report.html").read_text()
    pipeline = load_pipeline(tiny("flux_dev"))
    pipeline.load_lora_weights(folder, weight_name=lora["file"])
    assert any(torch.any(each) for name, each in pipeline.transformer.named_parameters() if "lora_B" in name)
    assert laptop.cloud.pods_left == []
    if laptop.store.kind == "hf":
        assert "me/lorapod-loras" in laptop.store.hub.private
