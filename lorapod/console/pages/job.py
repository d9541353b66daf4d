"""A job's page."""

from fastapi import APIRouter

from lorapod.console.render import Update

router = APIRouter()


@router.get("/running")
def running_jobs() -> Update:
    return Update()
