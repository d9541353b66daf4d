"""What an action gets from whoever runs it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lorapod.redact import Redactor
from lorapod.settings import Settings
from lorapod.vram import VramLedger

LOCAL_JOB_ID = "local_test"  # what the SDK calls every job that did not come from a queue


@dataclass(frozen=True, kw_only=True)
class Context:
    settings: Settings
    job_id: str
    redactor: Redactor = field(default_factory=Redactor)
    on_progress: Callable[[dict[str, Any]], None] = lambda progress: None
    stop: asyncio.Event = field(default_factory=asyncio.Event)  # save and return now
    vram: VramLedger = field(default_factory=VramLedger)
