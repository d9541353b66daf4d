"""The events that only the generating process sends. They travel with those of `events.py`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

# "swapping" reads LoRAs and puts them on the model. "sampling" includes decoding, and "saving" writes the files.
TimedPart = Literal["loading", "encoding", "swapping", "sampling", "saving"]


class Generated(BaseModel):
    """A picture or clip has been written."""

    model_config = ConfigDict(frozen=True)

    event: Literal["generated"] = "generated"
    index: int  # among the task's pictures, which may be generated in another order
    seconds: float  # of its sampling


class Timed(BaseModel):
    """A piece of work has ended. One task may send several of these for the same part."""

    model_config = ConfigDict(frozen=True)

    event: Literal["timed"] = "timed"
    part: TimedPart
    seconds: float
