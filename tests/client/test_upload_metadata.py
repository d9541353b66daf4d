"""Nothing but its pixels leaves the user's computer with a picture or a clip, and those stay exactly the same."""

import base64
import io
import zipfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from lorapod.client.upload.clean_picture import clean_picture
from lorapod.client.upload.resize import shrink_image
from lorapod.core.errors import JobError
from lorapod.data.media import images, video
from lorapod.preflight import dataset
from lorapod.run_state import fingerprint
from tests.client.test_upload import UploadedFiles, each, offered, received
from tests.support.media import PLACE, located_exif, photo, photos
from tests.support.tasks import run_tasks_here

XMP = b"<x:xmpmeta>" + PLACE + b"</x:xmpmeta>"


@pytest.fixture(autouse=True)
def _unpack_in_this_process(monkeypatch):
    run_tasks_here(monkeypatch, dataset)
    Path("mine/data").mkdir(parents=True)
    monkeypatch.chdir("mine")


def swapped_profile():
    """Return sRGB with its red and blue exchanged, so that losing the profile would show."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def located_picture(path, kind="JPEG", mode="RGB", orientation=1, **options):
    """Write a picture with the place in every part of the file that can hold it."""
    pillow_heif.register_heif_opener()
    image = Image.open(photo(Path("../scratch.png"), (96, 64))).convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    text = PngImagePlugin.PngInfo()
    text.add_text("Location", PLACE.decode())
    text.add(b"prVt", PLACE, after_idat=True)
    if options.get("save_all"):
        options["append_images"] = [image.rotate(90)]
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = located_exif(orientation)
    image.save(path, kind, exif=exif, xmp=XMP, comment=PLACE, pnginfo=text, icc_profile=swapped_profile(), **options)
    data = path.read_bytes()
    if kind == "JPEG":
        thumbnail = segment(0xE0, b"JFXX\0\x10\xff\xd8" + PLACE + b"\xff\xd9")
        iptc = segment(0xED, b"Photoshop 3.0\0" + PLACE)
        data = data[:2] + thumbnail + iptc + data[2:-2] + segment(0xFE, PLACE) + data[-2:]
    if kind in ("JPEG", "PNG", "WEBP"):
        data += b"\0\0\0\x18ftypmp42" + PLACE  # as in a motion photo
    path.write_bytes(data)
    assert PLACE in data
    return path


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("kind", "options", "upright_kind"),
    [
        ("JPEG", {}, "JPEG"),
        ("JPEG", {"progressive": True, "restart_marker_rows": 1}, "JPEG"),
        ("JPEG", {"mode": "CMYK"}, "JPEG"),
        ("MPO", {"save_all": True}, "JPEG"),
        ("PNG", {"mode": "RGBA"}, "PNG"),
        ("PNG", {"mode": "P", "transparency": 3}, "PNG"),
        ("WEBP", {"mode": "RGBA"}, "WEBP"),
        ("WEBP", {"lossless": True}, "WEBP"),
        ("WEBP", {"save_all": True}, "PNG"),
        ("TIFF", {"mode": "RGBA"}, "PNG"),
        ("GIF", {}, "PNG"),
        ("HEIF", {}, "PNG"),
        ("AVIF", {"speed": 10}, "PNG"),
    ],
)
def test_a_picture_keeps_its_pixels_and_nothing_else(kind, options, upright_kind, orientation):
    original = located_picture(Path("a.image"), kind, orientation=orientation, **options)
    Path("copy").write_bytes(clean_picture(original))
    assert PLACE not in Path("copy").read_bytes()
    with Image.open("copy") as copy:
        assert dict(copy.getexif()) == {}
        assert copy.format == (upright_kind if orientation == 1 else "PNG")
    assert np.array_equal(images.read_with_alpha(Path("copy")), images.read_with_alpha(original))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_picture_without_metadata_keeps_its_bytes_and_so_its_fingerprint(name):
    assert clean_picture(photo(Path(name))) == Path(name).read_bytes()


@pytest.mark.parametrize(("orientation", "width"), [(1, 96), (6, 80)])
def test_a_picture_that_shrinking_would_make_larger_loses_its_metadata_too(orientation, width):
    Image.open(photo(Path("a.png"), (96, 64))).save("a.jpg", quality=1, exif=located_exif(orientation))
    sent = shrink_image(Path("a.jpg"), (96, 64), lambda _: [(80, 53)]).content
    assert PLACE not in sent
    assert Image.open(io.BytesIO(sent)).width == width


@pytest.mark.parametrize("route", ["folder", "archive", "request"])
@pytest.mark.parametrize("may_inline", [True, False])
def test_no_file_of_a_job_is_sent_with_its_place(route, may_inline):
    files = [located_picture(Path("data", folder, "a.jpg")) for folder in ("target", "control")]
    with zipfile.ZipFile("data.zip", "w") as archive:
        for file in files:
            archive.write(file)
    inline = {str(file): base64.b64encode(file.read_bytes()).decode() for file in files}
    sources = {"folder": {}, "archive": {"dataset_path": "data.zip"}}
    source = sources.get(route, {"dataset_path": None, "dataset_files": inline})
    for folder in ("class/target", "class/control", "masks"):
        located_picture(Path(folder, "a.jpg"), quality=50)
    config = {"datasets": [{}, {"folder_path": "class", "mask_path": "masks", "is_reg": True}]}
    prompts = [{"prompt": "x", "ctrl_img": str(located_picture(Path("shot.jpg")))}]

    _, offer = offered("qwen_image_edit", may_inline=may_inline, config=config, sample_prompts=prompts, **source)
    sent = [path.read_bytes() for path in offer.files.values()]
    sent += map(base64.b64decode, offer.sent["params"].get("dataset_files", {}).values())
    assert b"".join(sent).count(b"JFIF") == 6
    assert PLACE not in b"".join(sent)


def test_a_previews_control_that_is_no_picture_is_not_sent():
    photos(Path("data/target"), 1)
    photos(Path("data/control"), 1, captions=False)
    Path("shot.jpg").write_bytes(PLACE)
    with pytest.raises(JobError, match=r"shot\.jpg, which is not an image"):
        offered("qwen_image_edit", sample_prompts=[{"prompt": "x", "ctrl_img": "shot.jpg"}])


def with_place_in_packet(packet, codec):
    """Put the place where a camera puts it: into an SEI message of H.264 or HEVC, or into a JPEG frame."""
    message = bytes([5, 16 + len(PLACE)]) + b"u" * 16 + PLACE + b"\x80"
    data = bytes(packet)
    changed = {
        "libx264": b"\0\0\0\1\x06" + message + data,
        "libx265": b"\0\0\0\1\x4e\x01" + message + data,
        "mjpeg": data[:2] + segment(0xFE, PLACE) + data[2:],
    }
    copy = av.Packet(changed.get(codec, data))
    for name in ("stream", "time_base", "pts", "dts", "duration", "is_keyframe"):
        setattr(copy, name, getattr(packet, name))
    return copy


def located_clip(path, codec, pixel_format="yuv420p", rotation=0, skipped_frames=0, **context):
    """Write a moving picture at 30 fps, with the place in its tags, in its packets and in a second track."""
    pixels = np.asarray(Image.open(photo(Path("../scratch.png"), (96, 64))))
    with av.open(str(path), "w") as container:
        container.metadata.update(title=PLACE.decode(), location="+48.8584+002.2945/")
        stream = container.add_stream(codec, rate=30, options={"x265-params": "log-level=none:pools=none"})
        stream.width, stream.height, stream.pix_fmt = 96, 64, pixel_format
        stream.metadata["handler_name"] = PLACE.decode()
        if rotation:
            stream.set_display_rotation(rotation)
        for name, value in context.items():
            setattr(stream.codec_context, name, value)
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono") if path.suffix == ".mov" else None
        packets = []
        for index in range(16):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, 3 * index, axis=1), format="rgb24")
            frame.pts = index - skipped_frames
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            container.mux(with_place_in_packet(packet, codec))
        if sound:
            samples = av.Packet(PLACE)
            samples.stream, samples.pts, samples.dts, samples.time_base = sound, 0, 0, Fraction(1, 30)
            container.mux(samples)
    return path


HLG = {"pixel_format": "yuv420p10le", "color_trc": 18, "color_primaries": 9, "colorspace": 9}


@pytest.mark.parametrize(
    ("name", "codec", "options", "sent_codec"),
    [
        ("phone.mp4", "libx264", {"rotation": -90}, "h264"),
        ("trimmed.mp4", "libx264", {"skipped_frames": 3}, "h264"),
        ("phone.mov", "libx265", {"rotation": 180, **HLG}, "hevc"),
        ("wide.mkv", "libx264", {"sample_aspect_ratio": Fraction(4, 3)}, "h264"),
        ("a.webm", "libvpx-vp9", {}, "vp9"),
        ("b.webm", "libvpx", {}, "vp8"),
        ("a.avi", "mpeg4", {}, "mpeg4"),
        ("a.wmv", "wmv2", {}, "wmv2"),
        ("a.flv", "flv", {}, "flv"),
        ("camera.avi", "mjpeg", {"pixel_format": "yuvj420p"}, "png"),
    ],
)
def test_a_clip_keeps_its_frames_and_nothing_else(name, codec, options, sent_codec):
    original = located_clip(Path("data", name), codec, **options)
    assert PLACE in original.read_bytes() or PLACE.decode().encode("utf-16-le") in original.read_bytes()
    here, offer = offered("wan21_1b", name="n", num_frames=5)
    there = received(offer.sent, UploadedFiles({}))

    (copy,) = each(there, "path")
    assert PLACE not in copy.read_bytes()
    with av.open(str(copy)) as container:
        (stream,) = container.streams
        assert stream.codec_context.name == sent_codec
        assert {"title", "location"}.isdisjoint(map(str.lower, container.metadata))
    frames = [list(video.read_frames(*each(job, "path"), *each(job, "frames"))) for job in (here, there)]
    assert np.array_equal(*frames)
    assert offered("wan21_1b", name="n", num_frames=5)[1].sent == offer.sent


def data_fingerprint(job):
    return fingerprint.of_data(job.process, job.datasets, fingerprint.file_digests(job.datasets), [])


@pytest.mark.parametrize("kind", ["clips", "pairs", "masks"])
def test_a_job_that_was_started_with_the_original_files_is_resumed_with_their_clean_copies(kind):
    model, params = "flux_dev", {}
    if kind == "clips":
        located_clip(Path("data/a.mp4"), "libx264")
        model, params = "wan21_1b", {"num_frames": 5}
    elif kind == "pairs":
        located_picture(Path("data/target/a.jpg"), orientation=6)
        located_picture(Path("data/control/a.jpg"), quality=50)
        model = "qwen_image_edit"
    else:
        located_picture(Path("data/a.jpg"))
        params["mask_path"] = str(located_picture(Path("masks/a.png"), "PNG").parent)
    here, offer = offered(model, resolution=128, **params)
    there = received(offer.sent, UploadedFiles(offer.files))

    (copy,) = each(there, "path")
    assert PLACE not in copy.read_bytes()
    assert data_fingerprint(there) == data_fingerprint(here)
    copy.write_bytes(copy.read_bytes() + b"edited")
    assert data_fingerprint(there) != data_fingerprint(here)
