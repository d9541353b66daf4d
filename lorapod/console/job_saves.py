"""A job's saves for the pages that show them, also while its store is down."""

import contextlib

from lorapod.client import Job
from lorapod.client.save_overview import SaveOverview, known_overview, read_overview
from lorapod.console.render import error_message
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError


def known_saves(state: ConsoleState, job: Job) -> SaveOverview:
    """Return what this computer knows. The store is not asked."""
    copy = state.watchers.copy_of(job)
    return known_overview(copy.result(), copy.find)


def current_saves(state: ConsoleState, job: Job) -> tuple[SaveOverview, str | None]:
    """Read the saves from the store. If that fails, return the known ones, and the cause."""
    try:
        with contextlib.closing(job):
            return read_overview(job, state.client().services.home, state.watchers.copy_of(job).folder), None
    except JobError as error:
        return known_saves(state, job), error_message(error)
