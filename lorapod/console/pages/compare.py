"""The compare page."""

from fastapi import APIRouter

router = APIRouter()
