"""The saves page."""

from fastapi import APIRouter

router = APIRouter()
