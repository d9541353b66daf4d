"""On this computer, as a process that outlives its client."""

import signal
from pathlib import Path

from lorapod.client.history import Run
from lorapod.client.runs.base import Driver, Going, Over
from lorapod.runner import Runner


class LocalDriver(Driver):
    def start(self, run: Run) -> None:
        job, cwd = {"id": run.token, "input": self.entry.requests().sent}, Path(self.record.cwd)
        self._runner(run).start(job, turn=self.services.home / "turn.lock", cwd=cwd if cwd.is_dir() else None)

    def look(self, run: Run) -> Going | Over:
        runner = self._runner(run)
        if runner.is_alive():
            progress = runner.progress()
            return Going("running", progress=progress) if progress else Going("queued", "Waiting for its turn.")
        self.record.progress = runner.progress() or self.record.progress
        result = runner.result()
        if result and result.get("stop_reason") == "terminated":  # by someone who meant it
            return Over(result, "terminated")
        return Over(result, cause=f"Its process ended without a result; see {runner.log_file}.")

    def stop(self, run: Run, *, force: bool) -> bool:
        self._runner(run).signal(signal.SIGKILL if force else signal.SIGTERM)
        return True

    def _runner(self, run: Run) -> Runner:
        return Runner(self.entry.folder / run.token, self.entry.log_file)
