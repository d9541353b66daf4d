"""The start page."""

from fastapi import APIRouter

router = APIRouter()
