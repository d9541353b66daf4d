"""Writing captions with a vision-language model: `python -m lorapod_trainer.captioner ORDER.json`.

It is a process of its own, so that all of its memory is free before training starts.
"""

import json
import logging
import sys
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.threads import prefetched
from lorapod.data import images, video
from lorapod.formats.caption_task import INSTRUCTION, CaptionTask, PictureToCaption
from lorapod.process.subtask import run_child
from lorapod_trainer.runtime import devices

log = logging.getLogger("lorapod")
_LONGEST_SIDE = 768
_MOST_TOKENS = 120
_BATCH = {"cuda": 8, "cpu": 2}


@torch.no_grad()
def write_captions(order: CaptionTask) -> None:
    dtype = torch.float32 if order.device == "cpu" else torch.bfloat16
    device = devices.open_device(order.device, dtype)
    try:
        processor = AutoProcessor.from_pretrained(order.model, trust_remote_code=False)
        model = AutoModelForImageTextToText.from_pretrained(
            order.model, dtype=dtype, device_map={"": device}, trust_remote_code=False
        )
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    except (ValueError, AttributeError, TypeError, ImportError) as error:
        raise JobError(
            "weights",
            f"{order.model} is not a vision-language chat model that transformers can load without custom code: "
            "correct LORAPOD_CAPTION_MODEL.",
        ) from error
    processor.tokenizer.padding_side = "left"  # every answer starts at the batch's last column
    size = _BATCH[device.type]
    pictures = prefetched(_read, order.pictures, ahead=size, threads=2)
    for start in range(0, len(order.pictures), size):
        batch = order.pictures[start : start + size]
        inputs = processor(
            text=[prompt] * len(batch), images=[[next(pictures)] for _ in batch], padding=True, return_tensors="pt"
        ).to(device, dtype)
        # Greedy, so that a picture always gets the same caption.
        tokens = model.generate(**inputs, max_new_tokens=_MOST_TOKENS, do_sample=False)
        answers = processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for picture, answer in zip(batch, answers, strict=True):
            atomic_write(picture.caption_file, whole_sentences(answer).encode(), durable=True)
        log.info("Captioned %d of %d", start + len(batch), len(order.pictures))


def whole_sentences(answer: str) -> str:
    """One line, without a last sentence that the token limit cut off."""
    text = " ".join(answer.split())
    return text if text.endswith((".", "!", '"')) or ". " not in text else text.rpartition(". ")[0] + "."


def _read(picture: PictureToCaption) -> Image.Image:
    if picture.frame is None:
        image = images.read_image(picture.path)
    else:
        image = next(video.read_frames(picture.path, [picture.frame]))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    # Qwen's processors refuse a sliver.
    return ImageOps.pad(image, (max(image.width, 32), max(image.height, 32))) if min(image.size) < 32 else image


def _main() -> dict[str, Path]:
    with devices.naming_memory_errors():
        write_captions(CaptionTask.model_validate(json.loads(Path(sys.argv[1]).read_bytes())))
    return {}


if __name__ == "__main__":
    sys.exit(run_child(_main, "trainer"))
