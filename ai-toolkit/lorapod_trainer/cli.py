"""The command line. A job is checked before torch is imported, so mistakes show at once."""

import argparse
import asyncio
import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from lorapod import events
from lorapod import log as logs
from lorapod.errors import JobError, as_job_error
from lorapod.jobfile.text import SUFFIXES, load_job
from lorapod.process.child import tune_hub
from lorapod.settings import Settings
from lorapod.stores.push import push, push_place, try_push
from lorapod_trainer.job import resolve_job
from lorapod_trainer.reporter import Reporter

log = logging.getLogger(__name__)
STOPPED = 130


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py", description="Train the LoRAs that job files describe.")
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="a job file, or the name of one in config/")
    parser.add_argument("-r", "--recover", action="store_true", help="go on to the next job after a failure")
    parser.add_argument("-n", "--name", help="the job's name, in place of config.name")
    parser.add_argument("-l", "--log", type=Path, metavar="FILE", help="append the log to this file too")
    args = parser.parse_args(argv)
    try:
        logs.configure("lorapod_trainer", file=args.log)
    except OSError as error:
        parser.error(f"--log {args.log} cannot be written: {error.strerror}")
    _tune_libraries()
    reporter = Reporter(events.emitter())
    failed = False
    for config in args.configs:
        try:
            if not _run(_find(config), args.name, reporter):
                return STOPPED
        except KeyboardInterrupt:
            return STOPPED
        except Exception as error:
            if not isinstance(error, JobError) or error.__cause__:
                log.exception("%s failed", config)
            reporter.fail(as_job_error(error))
            failed = True
            if not args.recover:
                break
    return int(failed)


def _tune_libraries() -> None:
    """Each of these is read once, when its library is imported."""
    tune_hub()
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Buckets of many sizes would fragment fixed segments.
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number the cards as NVML does


@contextlib.contextmanager
def _lasting_objects() -> Iterator[None]:
    """The libraries make millions, which the collector would walk again and again, and once more at exit."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


def _import_bitsandbytes() -> None:
    """peft imports it. On some CPUs that downloads and loads a 4-bit kernel that we have no use for."""
    if "bitsandbytes" not in sys.modules and "kernels" not in sys.modules:
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]


def _find(config: str) -> Path:
    folders = (Path(), Path("config"), Path(__file__).parent.parent / "config")
    candidates = (folder / f"{config}{suffix}" for folder in folders for suffix in ("", *SUFFIXES))
    if found := next((path for path in candidates if path.is_file()), None):
        return found
    raise JobError("invalid_request", f"There is no job file {config}: give its path, or its name in config/.")


def _run(path: Path, name: str | None, reporter: Reporter) -> bool:
    """False if a signal stopped it."""
    settings = Settings.from_env()
    file = load_job(path, name)
    for process in file.processes:
        job = resolve_job(settings, file, process)
        if hub := push_place(process.save):
            for warning in asyncio.run(try_push(settings, hub)):
                reporter.warn(warning)
        with _lasting_objects():
            _import_bitsandbytes()
            from lorapod_trainer.training import run_job
        if not run_job(settings, job, reporter):
            return False
        if hub:
            asyncio.run(push(settings, hub, job.outputs, str(job.outputs.folder)))
            log.info("Pushed to %s", hub)
    return True
