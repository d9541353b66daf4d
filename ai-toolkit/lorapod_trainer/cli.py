"""The trainer's command line. A job is checked before torch is imported, so mistakes show at once."""

import argparse
import asyncio
import logging
import os
import signal
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from lorapod.config.job_file import SUFFIXES, load_job
from lorapod.core import log as logs
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.hardware.machine import Ranks
from lorapod.planning import precompile
from lorapod.process import generator, liveness, standby
from lorapod.report.push_to_hub import push, push_location, try_push
from lorapod.report.summary import TrainingSummary
from lorapod.weights.resolve import found_files
from lorapod_trainer.job import resolve_job
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.runtime.startup import import_ahead, import_serving, import_training, tune_libraries

log = logging.getLogger(__name__)
STOPPED = 130  # the exit code after a signal
_MAX_PRECOMPILE_SECONDS = 900


def main(argv: Sequence[str]) -> int:
    """Run the jobs that the arguments name, and return the exit code."""
    tune_libraries()
    if list(argv[:1]) == [precompile.RUN_FLAG]:
        _precompile_and_exit(Path(argv[1]), int(argv[2]))
    if list(argv) == [standby.FLAG]:
        if not import_ahead():
            return 0
        argv = standby.wait_for_arguments()
    if list(argv) == [generator.FLAG]:
        return _generate()
    parser = _argument_parser()
    args = parser.parse_args(argv)
    try:
        logs.configure("lorapod_trainer", file=args.log, quiet=Ranks.from_env().rank > 0)
    except OSError as error:
        parser.error(f"--log {args.log} cannot be written: {error.strerror}")
    emit = events.open_emitter()
    liveness.connect(emit)
    return _run_job_files(args, Reporter(emit))


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run.py", description="Train the LoRAs that job files describe.")
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="a job file, or the name of one in config/")
    parser.add_argument("-r", "--recover", action="store_true", help="continue with the next job after a failure")
    parser.add_argument("-n", "--name", help="the job's name, which overrides config.name in the job file")
    parser.add_argument("-l", "--log", type=Path, metavar="FILE", help="also append the log to this file")
    parser.add_argument(precompile.FOLDER_FLAG, type=Path, help=argparse.SUPPRESS)
    return parser


def _run_job_files(args: argparse.Namespace, reporter: Reporter) -> int:
    exit_code = 0
    for config in args.configs:
        try:
            is_finished = _run_job_file(_find_job_file(config), args.name, args.precompile_folder, reporter)
            if not is_finished:
                return STOPPED
        except KeyboardInterrupt:
            return STOPPED
        except Exception as error:
            if not isinstance(error, JobError) or error.__cause__:
                log.exception("%s failed", config)
            reporter.fail(as_job_error(error))
            exit_code = 1
            if not args.recover:
                break
    return exit_code


def _generate() -> int:
    """Serve a worker's tasks of generating."""
    logs.configure("lorapod_trainer")
    emit = events.open_emitter()
    liveness.connect(emit)
    try:
        return import_serving().serve(Reporter(emit))
    except KeyboardInterrupt:
        return STOPPED


def _precompile_and_exit(folder: Path, share: int) -> NoReturn:
    """Compile one share of a job's blocks, and exit at once.

    The trainer waits for this process to end, and an orderly exit would first wait for Inductor's workers.
    """
    signal.alarm(_MAX_PRECOMPILE_SECONDS)  # ends this process if it hangs
    try:
        import_training()
        from lorapod_trainer.run.precompile import compile_ahead

        compile_ahead(folder, share)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _find_job_file(config: str) -> Path:
    for folder in (Path(), Path("config"), Path(__file__).parent.parent / "config"):
        for suffix in ("", *SUFFIXES):
            path = folder / f"{config}{suffix}"
            if path.is_file():
                return path
    raise JobError(
        "invalid_request", f"There is no job file {config}. Give the path of a job file, or the name of one in config/."
    )


def _run_job_file(path: Path, name: str | None, precompile_folder: Path | None, reporter: Reporter) -> bool:
    """Train each process block of a job file, and push it if asked. Return False if a signal stopped it."""
    settings = Settings.from_env()
    file = load_job(path, name)
    for process in file.processes:
        job = replace(resolve_job(settings, file, process), precompile_folder=precompile_folder)
        hub = push_location(process.save) if Ranks.from_env().rank == 0 else None
        if hub:
            reporter.warn_all(asyncio.run(try_push(settings, hub)))
        if not import_training(job.model.family).run_job(settings, job, reporter):
            return False
        if hub:
            summary = TrainingSummary.in_folder(job.model, process, job.outputs)
            summary = replace(summary, has_pairs=any(dataset.has_pairs for dataset in job.datasets))
            summary = replace(summary, model_files=found_files(settings, job.model, process.model))
            reporter.warn_all(asyncio.run(push(settings, hub, job.outputs, str(job.outputs.folder), summary)))
            log.info("Pushed to %s", hub)
    return True
