"""The first page of a visit."""

from fastapi import APIRouter
from markupsafe import escape

from lorapod.console.render import Update
from lorapod.console.state import State

router = APIRouter()


@router.get("/home-note")
def home_note(state: State) -> Update:
    return Update(fragments={"home-note": escape(state.home_note)})
