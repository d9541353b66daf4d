"""Writing a run's folder for TensorBoard, with one event file for each attempt."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from lorapod_trainer.tracking.protocol import TrackerTask


class TensorBoardTracker:
    def __init__(self, task: TrackerTask) -> None:
        self.location = str(task.folder)
        self._writer = EventFileWriter(self.location)
        # Readers drop what earlier attempts wrote from this step on.
        first_step = task.start_step + 1 if task.start_step else 0
        self._add(first_step, session_log=SessionLog(status=SessionLog.START))

    def add_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=number) for name, number in numbers.items()]
        self._add(step, summary=Summary(value=values))

    def add_text(self, step: int, key: str, text: str) -> None:
        self._add(step, summary=text_pb(key, text))

    def add_preview(self, step: int, key: str, path: Path, prompt: str) -> None:
        """Add a preview as a JPEG, because TensorBoard cannot show WebP. A clip is shown by its first frame."""
        encoded = io.BytesIO()
        with Image.open(path) as picture:
            picture.convert("RGB").save(encoded, "JPEG", quality=90)
            image = Summary.Image(width=picture.width, height=picture.height, encoded_image_string=encoded.getvalue())
        value = Summary.Value(tag=key, image=image, metadata=SummaryMetadata(summary_description=prompt))
        self._add(step, summary=Summary(value=[value]))

    def finish(self, *, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()  # so that a killed job loses nothing
