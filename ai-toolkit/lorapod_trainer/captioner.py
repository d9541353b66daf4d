"""The task that writes captions with a vision-language model.

It runs in a process of its own, so that all of its memory is free before training starts.
"""

import logging
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.threads import prefetched
from lorapod.data.captions.auto_captions import picture_to_caption
from lorapod.formats.caption_task import CaptionTask, PictureToCaption
from lorapod.process import liveness
from lorapod_trainer.runtime import devices

log = logging.getLogger("lorapod")
_MAX_TOKENS = 120
_BATCH_SIZES = {"cuda": 8, "cpu": 2}


@devices.naming_memory_errors()
@torch.no_grad()
def write_captions(task: CaptionTask) -> None:
    """Caption the task's pictures in batches, and write each caption to its file."""
    dtype = torch.float32 if task.device == "cpu" else torch.bfloat16
    device = devices.open_device(task.device, dtype)
    model, processor, chats = _load_model(task, device, dtype)
    model.register_forward_hook(lambda *_: liveness.report_work())  # once for each token
    processor.tokenizer.padding_side = "left"  # every answer starts at the batch's last column
    batch_size = _BATCH_SIZES[device.type]
    pictures = prefetched(_read_picture, task.pictures, ahead=batch_size, threads=2)
    for start in range(0, len(task.pictures), batch_size):
        batch = task.pictures[start : start + batch_size]
        prompts = [_with_opening(chats[picture.instruction], picture.opening) for picture in batch]
        images = [[next(pictures)] for _ in batch]
        inputs = processor(text=prompts, images=images, padding=True, return_tensors="pt").to(device, dtype)
        # Decoding is greedy, so that a picture always gets the same caption.
        tokens = model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)
        prompt_length = inputs["input_ids"].shape[1]
        answers = processor.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True)
        for picture, answer in zip(batch, answers, strict=True):
            atomic_write(picture.caption_file, whole_sentences(answer).encode(), durable=True)
        log.info("Captioned %d of %d", start + len(batch), len(task.pictures))


def _load_model(task: CaptionTask, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, dict[str, str]]:
    """Return the model, its processor, and each instruction in the model's chat format."""
    try:
        processor = AutoProcessor.from_pretrained(task.model, trust_remote_code=False)
        model = AutoModelForImageTextToText.from_pretrained(
            task.model, dtype=dtype, device_map={"": device}, trust_remote_code=False
        )
        chats = {}
        for instruction in {picture.instruction for picture in task.pictures}:
            message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": instruction}]}
            chats[instruction] = processor.apply_chat_template([message], add_generation_prompt=True)
    except (ValueError, AttributeError, TypeError, ImportError) as error:
        raise JobError(
            "weights",
            f"{task.model} is not a vision-language chat model that transformers can load without custom code. "
            "Set LORAPOD_CAPTION_MODEL to another model.",
        ) from error
    return model, processor, chats


def _with_opening(chat: str, opening: str) -> str:
    """Start the answer for the model. Some chat formats end in a line break, and others in "Assistant:"."""
    return chat + opening if chat[-1].isspace() or not opening else f"{chat} {opening}"


def whole_sentences(answer: str) -> str:
    """Return the answer on one line. If the token limit cut off its last sentence, drop that sentence."""
    text = " ".join(answer.split())
    if text.endswith((".", "!", '"')) or ". " not in text:
        return text
    return text.rpartition(". ")[0] + "."


def _read_picture(picture: PictureToCaption) -> Image.Image:
    return picture_to_caption(picture.path, picture.frame)
