"""The files of generated pictures and clips, with their settings inside.

Each file has two texts. "parameters" is in the form of AUTOMATIC1111's web UI, which Civitai and others read.
"lorapod" is JSON, and has the exact values.
"""

import json
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from lorapod import __version__
from lorapod.core.files import atomic_path
from lorapod.formats.generation import Base, PictureTask

_PNG_COMPRESSION = 1  # the GPU waits for it, and the default takes several times as long
_CLIP_QUALITY = "17"  # x264's CRF, at which the loss is hardly visible
_BT709 = 1  # FFmpeg's number for its matrix, its primaries and its transfer function
_LIMITED_RANGE = 1
_SPACES_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f]+")
_LINE_OPENINGS = ("Negative prompt:", "Steps:")  # by which readers find the other lines


def write_picture(picture: PictureTask, base: Base, sampler: str, frames: Sequence[Image.Image]) -> None:
    """Write a PNG, or an MP4 if there are several frames."""
    settings = _settings(picture, base, sampler)
    texts = {"parameters": _parameters(settings), "lorapod": json.dumps(settings)}
    with atomic_path(picture.path) as partial:
        if len(frames) > 1:
            _write_clip(partial, frames, picture.request.fps, texts)
        else:
            chunks = PngImagePlugin.PngInfo()
            for key, text in texts.items():
                chunks.add_text(key, text)
            frames[0].save(partial, "png", pnginfo=chunks, compress_level=_PNG_COMPRESSION)


def _settings(picture: PictureTask, base: Base, sampler: str) -> dict[str, Any]:
    """Return what the picture was made from, under the names of a request's params. No file is named."""
    request = picture.request
    settings = {
        "version": __version__,
        "model": base.model,
        "prompt": request.prompt,
        "negative_prompt": request.negative,
        "seed": request.seed,
        "width": request.width,
        "height": request.height,
        "sample_steps": request.steps,
        "guidance_scale": request.guidance,
        "sampler": sampler,
        "loras": [{"name": lora.name, "strength": picture.strength_of(lora)} for lora in picture.loras],
        "control_images": len(request.controls),
        **base.plan.placement.model_dump(include={"dtype", "qtype", "qtype_te"}),
    }
    if request.frames > 1:
        settings |= {"num_frames": request.frames, "fps": request.fps}
    return {**picture.metadata, **settings}


def _parameters(settings: Mapping[str, Any]) -> str:
    """Write the prompt, the negative prompt and the settings as one line each, whatever the user's texts hold."""
    prompt = _one_line(settings["prompt"])
    if prompt.startswith(_LINE_OPENINGS):
        prompt = f'"{prompt}"'
    tags = [f"<lora:{_tag_name(lora['name'])}:{lora['strength']:g}>" for lora in settings["loras"]]
    lines = [" ".join([prompt, *tags])]
    negative = _one_line(settings["negative_prompt"])
    if negative:
        lines.append(f"Negative prompt: {negative}")
    values = {
        "Steps": settings["sample_steps"],
        "Sampler": settings["sampler"],
        "CFG scale": f"{settings['guidance_scale']:g}",
        "Seed": settings["seed"],
        "Size": f"{settings['width']}x{settings['height']}",
        "Model": settings["model"],
        "Version": f"lorapod {settings['version']}",
    }
    lines.append(", ".join(f"{key}: {value}" for key, value in values.items()))
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return _SPACES_AND_CONTROLS.sub(" ", text).strip()


def _tag_name(name: str) -> str:
    return re.sub(r"[<>:]", "_", _one_line(name))


def _write_clip(path: Path, frames: Sequence[Image.Image], fps: float, texts: Mapping[str, str]) -> None:
    """Write H.264 in the form that every browser plays. Without its colour tags, players would guess the matrix."""
    import av

    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart+use_metadata_tags"}) as container:
        container.metadata.update(texts)
        rate = Fraction(fps).limit_denominator(1001)
        stream: Any = container.add_stream("libx264", rate=rate, options={"crf": _CLIP_QUALITY})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        for image in frames:
            frame = av.VideoFrame.from_image(image)
            converted = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            container.mux(stream.encode(converted))
        container.mux(stream.encode())
