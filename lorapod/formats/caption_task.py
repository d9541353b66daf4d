"""The task that the worker gives to the captioner's process."""

from pathlib import Path

from pydantic import BaseModel


class PictureToCaption(BaseModel):
    path: Path
    frame: int | None  # for a video, the index of its middle frame
    instruction: str
    opening: str  # the first words of the answer, which the model continues
    caption_file: Path  # for the words after the opening


class CaptionTask(BaseModel):
    model: Path
    device: str
    pictures: list[PictureToCaption]
