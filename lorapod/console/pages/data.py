"""The data page."""

from fastapi import APIRouter

router = APIRouter()
