import asyncio
import logging
from pathlib import Path

from lorapod.worker.discord import Webhook
from tests.support.discord import TOKEN, Discord


def test_a_message_is_posted_and_edited_in_its_thread_and_no_library_logs_the_webhook(caplog):
    async def post_and_edit(webhook):
        message_id = await webhook.post("started", Path("a.jpg"))
        return await webhook.edit(message_id, "done")

    Path("a.jpg").write_bytes(b"pixels")
    with Discord() as discord, caplog.at_level(logging.DEBUG):
        assert asyncio.run(post_and_edit(Webhook(f"{discord.webhook}?thread_id=7")))
    (message,) = discord.messages
    assert message.texts == ["started", "done"]
    assert message.files == {"preview.jpg": b"pixels"}
    assert message.thread == "7"
    assert TOKEN not in caplog.text
