"""History: every job that this computer remembers."""

import time

from lorapod.client.display import cost_in_words
from lorapod.console.render import html, panel
from lorapod.console.state import ConsoleState
from lorapod.models import MODELS


class HistoryPage:
    def __init__(self, desk: ConsoleState) -> None:
        self._desk, self.list = desk, panel(elem_id="history", js_on_load=html("history.js"))
        self.outputs = [self.list]

    def show(self) -> str:
        client, rows = self._desk.client(), []
        client.statuses()
        for job in reversed(client.jobs()):
            status = job.status
            facts = [
                MODELS[status.model].title if status.model in MODELS else status.model,
                {"local": "on this computer", "endpoint": "on an endpoint", "pod": "on a pod"}[status.where],
                f"step {status.step:,}" + (f" of {status.steps_total:,}" if status.steps_total else ""),
                *filter(None, [cost_in_words(status)]),
                time.strftime("%b %d, %H:%M", time.localtime(status.created)),
            ]
            rows.append({"id": job.id, "status": status, "facts": facts, "may_reuse": self._desk.may_start_from(job)})
        return html("history", rows=rows, trouble=client.trouble)
