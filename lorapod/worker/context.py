"""The settings and resources that an action receives along with its request."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lorapod.core.redact import Redactor
from lorapod.core.settings import LOCAL_JOB_ID, Settings
from lorapod.process.installation import TrainerInstallation
from lorapod.process.standby import Standby
from lorapod.worker.deadline import Deadline
from lorapod.worker.vram import VramGuard
from lorapod.worker.warm import WarmState


@dataclass(frozen=True, kw_only=True)
class Context:
    settings: Settings
    job_id: str
    request_digest: str = ""  # of the job's input, by which a client that lost the job's id finds its attempts
    metadata: Any = field(default=None, repr=False)  # the caller's own JSON, for what is written to the store
    s3_config: Any = field(default=None, repr=False)  # as the caller sent it
    deadline: Deadline = field(default_factory=Deadline)  # its clock starts with the job
    redactor: Redactor = field(default_factory=Redactor)
    on_progress: Callable[[dict[str, Any]], None] = lambda progress: None
    stop: asyncio.Event = field(default_factory=asyncio.Event)  # when set, the job saves and returns
    vram: VramGuard = field(default_factory=VramGuard)
    standby: Standby = field(default_factory=Standby)
    installation: TrainerInstallation = field(default_factory=TrainerInstallation)
    warm: WarmState = field(default_factory=WarmState)

    @property
    def deployed(self) -> bool:
        """Tell whether the job runs on a serverless worker, whose disk is lost when the endpoint scales down."""
        return self.settings.serverless and self.job_id != LOCAL_JOB_ID
