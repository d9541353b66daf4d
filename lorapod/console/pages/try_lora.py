"""The try_lora page."""

from fastapi import APIRouter

router = APIRouter()
