"""Measure how well the scores choose a save, how they do on real photos, and what they cost."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import diffusers
import transformers

from benchmarks.learning import Finding
from benchmarks.likeness import choices, cost, photos
from benchmarks.likeness.replay import cached_encoder
from benchmarks.likeness.runs import RUNS
from lorapod.core.settings import SCORE_MODEL, Settings, absolute_path
from lorapod.weights import resolve
from lorapod.weights.download import download_missing
from lorapod_trainer.scoring.encoder import ImageEncoder


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.likeness", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    toy = commands.add_parser("toy", help="judge the choices in one half of the toy runs")
    toy.add_argument("half", choices=RUNS)
    toy.add_argument("--cache", type=absolute_path, default="~/.cache/lorapod-likeness", help="where runs are kept")
    real = commands.add_parser("photos", help="tell subjects and copies apart in real photos")
    real.add_argument("folder", type=Path, help="a folder with a subfolder of photos for each subject")
    commands.add_parser("cost", help="time the encoder, and compare the default jobs' quotes")
    options = parser.parse_args()
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()

    missed = False
    for text, is_met in _findings(options):
        print(text if is_met else f"{text}  MISSED", flush=True)
        missed |= not is_met
    return int(missed)


def _findings(options: argparse.Namespace) -> Iterator[Finding]:
    settings = Settings.from_env()
    folder = download_missing(settings, [resolve.score_model_part(settings, SCORE_MODEL)])[resolve.SCORE_MODEL]
    if options.command == "toy":
        return choices.findings(options.half, options.cache, cached_encoder(folder))
    if options.command == "photos":
        return photos.findings(options.folder, ImageEncoder(folder))
    return cost.findings(folder)


if __name__ == "__main__":
    sys.exit(main())
