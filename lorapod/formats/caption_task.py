"""The task that the worker gives to the captioner's process."""

from pathlib import Path

from pydantic import BaseModel

INSTRUCTION = (
    "Describe this picture in one or two plain sentences: the subject, what it is doing, the setting, the "
    "lighting and the style. Start with the subject. Do not name anyone, and do not guess."
)


class PictureToCaption(BaseModel):
    path: Path
    frame: int | None  # for a video, the index of its middle frame
    caption_file: Path


class CaptionTask(BaseModel):
    model: Path
    device: str
    pictures: list[PictureToCaption]
