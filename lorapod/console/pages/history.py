"""The history page."""

from fastapi import APIRouter

router = APIRouter()
