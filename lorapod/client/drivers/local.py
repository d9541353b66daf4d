"""On this computer, as a process that outlives its client."""

import signal
from pathlib import Path

from lorapod.client.drivers.base import Driver, Ended, Running
from lorapod.client.job_records import JobRun
from lorapod.process.detached import DetachedJob


class LocalDriver(Driver):
    def start(self, run: JobRun) -> None:
        job, cwd = {"id": run.token, "input": self.entry.requests().sent}, Path(self.record.cwd)
        self._runner(run).start(job, turn=self.services.home / "turn.lock", cwd=cwd if cwd.is_dir() else None)

    def look(self, run: JobRun) -> Running | Ended:
        runner = self._runner(run)
        if runner.is_alive():
            progress = runner.progress()
            return Running("running", progress=progress) if progress else Running("queued", "Waiting for its turn.")
        self.record.progress = runner.progress() or self.record.progress
        result = runner.result()
        if result and result.get("stop_reason") == "terminated":  # by someone who meant it
            return Ended(result, "terminated")
        return Ended(result, cause=f"Its process ended without a result; see {runner.log_file}.")

    def stop(self, run: JobRun, *, force: bool) -> bool:
        self._runner(run).signal(signal.SIGKILL if force else signal.SIGTERM)
        return True

    def _runner(self, run: JobRun) -> DetachedJob:
        return DetachedJob(self.entry.folder / run.token, self.entry.log_file)
