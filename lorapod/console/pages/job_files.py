"""The job_files page."""

from fastapi import APIRouter

router = APIRouter()
