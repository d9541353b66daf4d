"""What a worker reads from what the client ships is the job that the user's own files describe."""

import asyncio
import base64
import copy
import io
import json
import os
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import safetensors.numpy
from PIL import Image

from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.store_access import StoreAccess
from lorapod.client.upload import request
from lorapod.client.upload.resize import shrink_image, smallest_size
from lorapod.config.request import parse_request
from lorapod.config.samples import previews_of
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.data.media import video
from lorapod.data.views import View
from lorapod.formats.lora_file import header_of, pretrained_files
from lorapod.formats.peft_config import peft_config_of
from lorapod.models.sizes import bucket_size, control_sizes
from lorapod.preflight import dataset
from lorapod.preflight.stored_inputs import with_stored_inputs
from lorapod.preflight.validate import check_request, with_datasets
from lorapod.run_state import fingerprint
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.worker.context import Context
from tests.support import lora_headers
from tests.support.intake import tarred, write_file, zipped
from tests.support.media import clip, photo, photos
from tests.support.tasks import run_tasks_here

LARGE = (400, 300)


@pytest.fixture(autouse=True)
def _unpack_in_this_process(monkeypatch):
    run_tasks_here(monkeypatch, dataset)
    Path("mine").mkdir()
    monkeypatch.chdir("mine")


def offered(model="flux_dev", *, may_inline=True, **params):
    params = {"dataset_path": "data", "resolution": [64, 96]} | params
    draft = TrainingDraft(Settings.from_env(), {"model": model, "params": params}, None, {})
    draft.read_dataset()
    quoted, facts = {"quote": {}, "plan": {}, "warnings": []}, {"where": "endpoint", "hardware": ""}
    return draft.dataset, draft.offer(quoted, StoreAccess(url="s3://bucket"), may_inline=may_inline, **facts)


class UploadedFiles:
    job_url = "s3://bucket/n"

    def __init__(self, files):
        self._files = files

    async def get(self, wanted):
        for key in wanted.keys() & self._files.keys():
            wanted[key].parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._files[key], wanted[key])
        return list(self._files)

    async def close(self):
        pass


def received(request, store):
    """As a worker reads it."""

    async def read():
        parsed, context = parse_request(json.loads(json.dumps(request)), {}), Context(settings=settings, job_id="1")
        job = check_request(settings, parsed.known_model(), parsed.params, "n", context.redactor)
        try:
            job = await with_stored_inputs(job, store, folder / "stored")
        finally:
            await store.close()
        return with_datasets(settings, job, *await dataset.fetch_and_scan(job, folder, context.settings, context.stop))

    settings, folder = Settings.from_env(), Path(tempfile.mkdtemp(dir="..")).resolve()
    return asyncio.run(read())


def meaning(job):
    """The facts that must be equal, and the pixels that must be nearly so."""
    facts, views = [fingerprint.of_settings(job.model, job.process)], []
    for scanned in job.datasets:
        for item in scanned.items:
            buckets = scanned.buckets_of(item, job.model)
            facts.append((scanned.caption_of(item), item.repeats, item.frames, item.held_out, buckets))
            for size in buckets:
                views.append(View(path=item.path, size=size, frames=item.frames))
                if item.mask:
                    views.append(View(path=item.mask, size=size, kind="alpha" if item.mask == item.path else "mask"))
                for control in item.controls:
                    facts.append(control_sizes(job.model, control.size, size, False))
                    views.append(View(path=control.path, size=size, kind="control"))
            facts.append([view.kind for view in views])
    for preview in previews_of(job.model, job.process):
        facts.append(replace(preview, controls=len(preview.controls)))
        views += [View(path=path, size=(64, 64), kind="control") for path in preview.controls]
    facts += [(expert, path.read_bytes()) for expert, path in pretrained_files(job.model, job.process).items()]
    return facts, [np.stack(view.read()).astype(int) for view in views]


def sent_whole(model="flux_dev", **params):
    """Asserts that the job is the same on a worker that has none of the user's files. Returns both sides."""
    here, offer = offered(model, **params)
    facts, pixels = meaning(here)
    home = Path.cwd()
    assert str(home) not in json.dumps(offer.sent)
    files = {key: shutil.copy(path, home.parent / Path(key).name) for key, path in offer.files.items()}
    os.chdir(home.parent)
    shutil.rmtree(home)
    home.mkdir()
    os.chdir(home)
    there = received(offer.sent, UploadedFiles(files))
    their_facts, their_pixels = meaning(there)
    assert their_facts == facts
    assert max(np.abs(a - b).mean() for a, b in zip(pixels, their_pixels, strict=True)) < 2.5
    return here, there


def each(job, field):
    return [getattr(item, field) for dataset in job.datasets for item in dataset.items]


def opened(which=0, size=LARGE):
    return Image.open(photo(Path("../scratch.png"), size, which)).copy()


def lora(name, value):
    shapes = lora_headers.lora(lora_headers.WAN_LAYER, 2, 5120, 5120) if "_noise" in name or name[0] == "b" else None
    return lora_headers.save(name, shapes or lora_headers.lora(), value)


@pytest.mark.parametrize("may_inline", [True, False])
def test_photos_of_every_kind_arrive_upright_and_shrunk_with_their_captions_and_repeats(may_inline):
    photo(Path("data/10_cat/b é.jpg"), LARGE, 0, "the cat\u2019s whiskers\nin close-up")
    photo(Path("data/10_cat/b é.png"), (300, 400), 1)
    photo(Path("data/small.png"), (80, 48), 2, "[trigger] is small")
    exif = Image.Exif()
    exif[0x0112] = 6
    opened(3).save("data/turned.jpg", exif=exif, quality=95)
    pillow_heif.from_pillow(opened(1)).save("data/phone.HEIC", quality=90)
    (alpha := opened(2)).putalpha(Image.linear_gradient("L").resize(LARGE))
    alpha.save("data/alpha.png")
    Path("data/phone.caption").write_bytes("crème brûlée".encode("cp1252"))
    Path("data/broken.jpg").write_bytes(b"no photo")

    options = {"skip_bad_files": True, "alpha_mask": True, "default_caption": "a thing", "trigger_word": "ohwx"}
    here, there = sent_whole(may_inline=may_inline, validation={"holdout": 1}, **options)
    assert (each(there, "name"), each(there, "repeats")) == (each(here, "name"), [10, 10, 1, 1, 1, 1])
    assert each(there, "size") == [(128, 96), (96, 128), (128, 96), (128, 96), (80, 48), (96, 128)]


@pytest.mark.parametrize("pack", [zipped, lambda files: tarred(files, "gz")])
def test_an_archive_with_a_table_of_captions_arrives_as_it_reads(pack):
    files = {f"set/train/{n}.jpg": photo(Path("p.jpg"), LARGE, n).read_bytes() for n in range(3)}
    table = 'file_name;text\r\ntrain/0.jpg;"a; b"\r\ntrain/2.jpg;café\r\n'.encode("utf-16")
    _, there = sent_whole(dataset_path=write_file(pack(files | {"set/metadata.csv": table})))
    assert (each(there, "name"), each(there, "caption")) == (
        [f"train/{n}.jpg" for n in range(3)],
        ["a; b", "", "café"],
    )


def test_awkward_names_keep_their_order_and_take_nothing_of_their_neighbours():
    long = "猫" * 83
    names = ["a.jpg", "a.jpg.png", "b\\.jpg", "c\\d.jpg", os.fsdecode(b"d\xe9.jpg"), f"{long}1.jpg", f"{long}2.jpg"]
    for n, name in enumerate(names):
        photo(Path("data", name), (96, 64), n, None if name == "a.jpg.png" else f"number {n}")
    photo(Path("masks/a.png"), (96, 64))
    photo(Path(f"masks/{long}2.png"), (96, 64), 1)
    _, there = sent_whole(mask_path="masks")
    assert each(there, "caption") == ["number 0", "", *(f"number {n}" for n in range(2, 7))]


def test_masks_and_a_regularisation_set_arrive():
    photos(Path("data/deep"), 2, LARGE)
    photo(Path("masks/1.jpg"), (800, 600), 3)
    photos(Path("class"), 2, LARGE, first=2, captions=False)
    datasets = [{"mask_path": "masks", "num_repeats": 3}, {"folder_path": "class", "is_reg": True, "flip_x": True}]
    _, there = sent_whole(config={"datasets": datasets}, default_caption="ohwx")
    assert [mask and Image.open(mask).size for mask in each(there, "mask")] == [None, (128, 96), None, None]


@pytest.mark.parametrize(
    ("model", "targets", "controls", "params"),
    [
        ("qwen_image_edit", "data/set/Target", ["data/set/control"], {}),
        ("qwen_image_edit", "data/After", ["data/before"], {}),
        ("qwen_image_edit_2509", "data/2_target", ["one", "two"], {"control_path": ["one", "two"]}),
    ],
)
def test_an_edit_models_pairs_arrive(model, targets, controls, params):
    photos(Path(targets), 2, LARGE)
    photo(Path("masks/0.png"), LARGE, 2)
    photo(Path(controls[0], "0.bmp"), (1600, 1200), 2)
    photo(Path(controls[-1], "1.png"), (90, 120), 3)
    for folder in controls[1:]:
        photo(Path(folder, "0.png"), (120, 90), 1)
    _, there = sent_whole(model, mask_path="masks", **params)
    sizes = [[control.size for control in controls] for controls in each(there, "controls")]
    assert sizes == [[(1195, 896), *[(120, 90)] * len(controls[1:])], [(90, 120)]]


@pytest.mark.parametrize(("folder", "name"), [("data", "0.png"), ("data/after", "after/0.png")])
def test_plain_photos_arrive_as_they_are_named_for_a_model_that_also_edits(folder, name):
    photos(Path(folder), 1, LARGE)
    _, there = sent_whole("flux2_klein_4b")
    assert (each(there, "name"), each(there, "controls")) == ([name], [()])


def test_capped_controls_arrive_no_smaller_than_they_are_before_their_edges_are_cropped():
    photos(Path("data/after"), 2, LARGE)
    photo(Path("data/before/0.bmp"), (1600, 1200), 2)
    photo(Path("data/before/1.png"), (90, 120), 3)
    _, there = sent_whole("flux2_klein_4b")
    assert [control.size for (control,) in each(there, "controls")] == [(1183, 887), (90, 120)]


@pytest.mark.parametrize(
    "params",
    [
        {"sample_prompts": [{"prompt": "x --w 3", "ctrl_img": "my shot.jpg", "seed": 5}, "borrows"]},
        {"sample_prompts": [{"prompt": "x", "ctrl_img": "my shot.jpg"}], "config": {"train": {"disable_sampling": 1}}},
        {"config": {"sample": {"prompts": ["x --w 128 --ctrl_img my shot.jpg", "borrows --seed 9"]}}},
    ],
)
def test_the_control_pictures_of_previews_arrive(params):
    photos(Path("data/target"), 1)
    photos(Path("data/control"), 1, first=1, captions=False)
    photo(Path("my shot.jpg"), (120, 90), 3)
    _, there = sent_whole("qwen_image_edit", **params)
    assert previews_of(there.model, there.process)[0].controls[0].name.endswith("-my_shot.jpg")


@pytest.mark.parametrize(
    ("given", "experts", "values"),
    [
        (["b.safetensors", "a_high_noise.safetensors"], {}, [3, 1]),
        ("a_low_noise.safetensors", {}, [1, 2]),
        ("a_high_noise.safetensors", {"train_high_noise": False}, [2]),
    ],
)
def test_clips_and_the_loras_to_start_from_arrive(given, experts, values):
    made = np.stack(list(video.read_frames(clip(Path("data/a.mp4"), 9, size=(256, 128)), range(5))))
    photo(Path("data/b.jpg"), LARGE, caption="a still")
    for value, name in enumerate(("a_high_noise", "a_low_noise", "b"), 1):
        lora(f"{name}.safetensors", value)
    config = {"network": {"pretrained_lora_path": given}, "model": {"model_kwargs": experts}}
    _, there = sent_whole("wan22_14b", num_frames=5, config=config)
    files = pretrained_files(there.model, there.process).values()
    assert [safetensors.numpy.load_file(path)[f"{lora_headers.WAN_LAYER}.alpha"] for path in files] == values
    assert np.array_equal(list(video.read_frames(each(there, "path")[0], range(5))), made)
    assert len(each(there, "frames")[0]) == 5


def test_from_lora_arrives_with_its_rank_and_pefts_config():
    photos(Path("data"))
    path = lora_headers.save("adapter_model.safetensors", lora_headers.lora(rank=40))
    Path("adapter_config.json").write_text('{"r": 40, "lora_alpha": 5}')

    _, offer = offered(from_lora=path)
    there = received(offer.sent, UploadedFiles(offer.files))

    (arrived,) = pretrained_files(there.model, there.process).values()
    assert offer.sent["params"]["from_lora"][0].startswith("store://")
    assert there.process.network.lora_rank == 40
    assert peft_config_of("", header_of(arrived).metadata).lora_alpha == 5


def test_a_lora_that_only_the_worker_reaches_is_left_to_it_with_a_warning():
    photos(Path("data"))
    _, offer = offered(from_lora="/runpod-volume/no/such.safetensors")
    assert offer.sent["params"]["from_lora"] == ["/runpod-volume/no/such.safetensors"]
    assert "network" not in offer.sent["params"]["config"]
    assert "the quote assumes rank 16" in offer.warnings[0]


def test_files_in_the_request_itself_are_shrunk_too():
    files = {"a.jpg": base64.b64encode(photo(Path("a.jpg"), LARGE).read_bytes()).decode(), "a.txt": "aGk="}
    config = {"network": {"pretrained_lora_path": lora("old.safetensors", 1)}, "training_folder": str(Path.cwd())}
    _, there = sent_whole(dataset_path=None, dataset_files=files, config=config, output_path="out")
    assert (each(there, "size"), each(there, "caption")) == ([(128, 96)], ["hi"])


@pytest.mark.parametrize("resolutions", [[512], [512, 768, 1024], [1328]])
def test_a_photo_is_shrunk_to_the_largest_size_that_training_uses_and_no_smaller(resolutions):
    def uses(size):
        return [bucket_size(size, side, 16) for side in resolutions]

    for size in np.random.default_rng(0).integers(2000, 8000, (200, 2)).tolist():
        smaller, (width, height) = smallest_size(tuple(size), uses), uses(size)[-1]
        assert uses(smaller) == uses(size)
        assert 1 <= min(smaller[0] / width, smaller[1] / height) < 1.05
        assert abs(smaller[1] - smaller[0] * size[1] / size[0]) < 1
    assert smallest_size((400, 300), uses) == (400, 300)


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [("a.jpg", {}, "JPEG"), ("a.bmp", {}, "PNG"), ("a.webp", {}, "JPEG"), ("a.webp", {"lossless": True}, "PNG")],
)
def test_what_was_lossless_stays_so_and_no_location_is_sent(name, options, kind):
    exif = Image.Exif()
    exif[0x8825] = {1: "N"}
    opened().save(name, exif=exif, **options)
    with Image.open(io.BytesIO(shrink_image(Path(name), LARGE, lambda _: [(64, 48)]).content)) as image:
        assert (image.format, image.size, dict(image.getexif())) == (kind, (64, 48), {})


def test_a_photo_that_would_grow_is_sent_as_it_is():
    opened().save("a.jpg", quality=5)
    assert shrink_image(Path("a.jpg"), LARGE, lambda _: [(320, 240)]).content == Path("a.jpg").read_bytes()


@pytest.mark.parametrize(("megabytes", "is_inline"), [(6.7, True), (6.76, False)])
def test_the_body_holds_the_dataset_only_while_it_stays_under_9_mb(megabytes, is_inline):
    Path("data").mkdir()
    opened(size=(64, 64)).save("data/a.jpg", icc_profile=bytes(round(megabytes * 1e6)))  # A profile is sent too.
    _, offer = offered()
    params, size = offer.sent["params"], len(json.dumps({"input": offer.sent}))
    assert ("dataset_files" in params, 8.9e6 < size < 9e6, size < 1000) == (is_inline, is_inline, not is_inline)
    assert params["config"]["datasets"] == ([{"folder_path": f"store://{key}"} for key in offer.files] or [{}])
    assert (len(offer.files), offer.upload_bytes > megabytes * 1e6) == (1 - is_inline, True)


@pytest.mark.parametrize("inline_bytes", [request.INLINE_BYTES, 0])
def test_the_same_files_make_the_same_job_wherever_they_are(world, monkeypatch, inline_bytes):
    def prepare(folder):
        return world.prepare("endpoint", name=None, dataset_path=folder, resolution=64)

    monkeypatch.setattr(request, "INLINE_BYTES", inline_bytes)
    first = photos(Path("first"), 3, LARGE)
    for path in shutil.copytree(first, Path("second")).iterdir():
        os.utime(path, (10**9, 10**9))
    one, two = prepare("first"), prepare("second")
    Path("second/1.txt").write_text("another caption")
    assert (one.digest, one.files.keys(), len(one.files)) == (two.digest, two.files.keys(), not inline_bytes)
    assert prepare("second").digest != one.digest


def test_a_worker_takes_stored_files_from_its_own_job_alone(make_store):
    def failure(source):
        request = copy.deepcopy(offer.sent)
        request["params"]["config"]["datasets"][0]["folder_path"] = source
        with pytest.raises(JobError) as caught:
            received(request, UploadedFiles({}))
        return str(caught.value)

    photos(Path("data"))
    store, (_, offer) = make_store("folder"), offered(may_inline=False)
    for key, path in offer.files.items():
        store.write(key, path.read_bytes())
    assert each(received(offer.sent, StoreClient(StoreLocation(kind="folder", root=store.url), "n", 0)), "name") == [
        "0.png",
        "1.png",
    ]
    assert "does not exist. Send the job's files again" in failure("store://resume/input-gone.zip")
    for source in ("store://result.json", "store://resume/input-/../../other/a.zip"):
        assert "must have the form store://resume/input-" in failure(source)


@pytest.mark.parametrize("source", ["s3://bucket/photos", "/runpod-volume/no/such"])
def test_a_dataset_that_only_the_worker_reaches_is_left_to_it(source, monkeypatch):
    monkeypatch.delattr(dataset, "run_task")
    network = {"pretrained_lora_path": "hf://me/loras/a.safetensors"}
    read, offer = offered(dataset_path=source, config={"network": network}, output_path="/runpod-volume/out")
    params = offer.sent["params"]
    assert (read, offer.files, params["dataset_path"], params["config"]) == (None, {}, source, {"network": network})
    assert (params["output_path"], offer.out) == ("/runpod-volume/out", Path("output").absolute())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"dataset_path": None}, "There is no dataset. Give a folder"),
        ({"dataset_path": "typo"}, "typo does not exist"),
        ({"mask_path": "/runpod-volume/no/such"}, "only a worker can read, but .* on this computer"),
        ({"model_path": "./data"}, "weights ./data are on this computer"),
        ({"config": {"model": {"quantize": True, "qtype": "uint3|./fix.safetensors"}}}, "are on this computer"),
        ({"config": {"network": {"pretrained_lora_path": "typo.safetensors"}}}, "typo.safetensors does not exist"),
        ({"config": {"network": {"pretrained_lora_path": "data/0.png"}}}, "is not a safetensors file"),
        ({"output_path": "data/0.png"}, "cannot be written"),
    ],
)
def test_what_a_worker_could_not_use_is_refused_before_anything_is_spent(params, message):
    photos(Path("data"))
    with pytest.raises(JobError, match=message):
        offered(**params)


def test_a_full_disk_while_packing_is_named(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    photos(Path("data"))
    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    with pytest.raises(JobError, match="TMPDIR") as caught:
        offered()
    assert caught.value.code == "disk_full"
