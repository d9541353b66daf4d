"""A Discord webhook. Its URL is a secret, so nothing here raises or logs more than the kind of a failure."""

import asyncio
import json
import logging
import math
import re
import time
from pathlib import Path
from typing import Any

import lorapod

log = logging.getLogger(__name__)
_LONGEST_TEXT, _LARGEST_FILE = 2000, 8 * 2**20
_SECONDS, _TRIES = 10, 3
_NO_EMBEDS = 4  # or Discord would fetch a link in a user's text
_UNKNOWN_MESSAGE = 10008


def escaped(text: str) -> str:
    """Shown as it is, not as Markdown or a mention."""
    return re.sub(r"([\\*_~`|<>#\[\]])", r"\\\1", text).replace("@", "@\u200b")


class Webhook:
    def __init__(self, url: str) -> None:
        self._url, self._not_before = url.strip(), 0.0

    async def post(self, text: str, picture: Path | None = None) -> str | None:
        """The new message's id."""
        reply = await self._call("POST", "", {"flags": _NO_EMBEDS} | _message(text), picture)
        return str(reply["id"]) if "id" in reply else None

    async def edit(self, message: str, text: str) -> bool:
        """False if someone has deleted the message."""
        reply = await self._call("PATCH", f"messages/{message}", _message(text), None)
        return reply.get("code") != _UNKNOWN_MESSAGE

    async def _call(self, method: str, path: str, message: dict[str, Any], picture: Path | None) -> dict[str, Any]:
        """Only what Discord has turned away is sent again, so that no message shows twice."""
        for _ in range(_TRIES):
            if self._not_before == math.inf:
                break
            await asyncio.sleep(self._not_before - time.monotonic())
            try:
                status, reply = await self._send(method, path, message, picture)
            except Exception as error:
                log.info("Discord was not reached (%s)", type(error).__name__)
                break
            if status in (401, 403, 404) and reply.get("code") != _UNKNOWN_MESSAGE:
                log.warning("Discord refuses the webhook (HTTP %d): check DISCORD_WEBHOOK_URL.", status)
                self._not_before = math.inf
            if picture and status in (400, 413):  # the text matters more
                picture = None
            elif status != 429:
                return reply
        return {}

    async def _send(
        self, method: str, path: str, message: dict[str, Any], picture: Path | None
    ) -> tuple[int, dict[str, Any]]:
        import aiohttp  # slow to import, and most jobs have no webhook
        from yarl import URL

        base, body = URL(self._url), dict[str, Any](json=message)
        url = (base / path).with_query(base.query) if path else base.update_query(wait="true")
        if picture and picture.is_file() and picture.stat().st_size <= _LARGEST_FILE:
            body = {"data": (form := aiohttp.FormData())}
            form.add_field("payload_json", json.dumps(message), content_type="application/json")
            form.add_field("files[0]", picture.read_bytes(), filename=f"preview{picture.suffix}")
        headers = {"User-Agent": f"lorapod/{lorapod.__version__}"}
        async with (
            asyncio.timeout(_SECONDS),
            aiohttp.ClientSession(headers=headers, trust_env=True) as session,
            session.request(method, url, **body) as response,
        ):
            reply = dict(await response.json()) if response.content_type == "application/json" else {}
            pause = 0.0
            if response.status == 429:
                pause = float(reply.get("retry_after") or response.headers.get("Retry-After") or 5)
            elif response.headers.get("X-RateLimit-Remaining") == "0":
                pause = float(response.headers.get("X-RateLimit-Reset-After") or 2)
            self._not_before = max(self._not_before, time.monotonic() + pause)
            return response.status, reply


def _message(text: str) -> dict[str, Any]:
    short = text if len(text) <= _LONGEST_TEXT // 2 else text[: _LONGEST_TEXT // 2 - 1] + "…"  # an emoji counts twice
    return {"content": short, "allowed_mentions": {"parse": []}}
