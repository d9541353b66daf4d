"""Measure what the demo's model learns from variations on the demo's job: `python -m benchmarks.learning`.

The stock pipeline generates pictures with each LoRA, and they are scored from 0 to 1. "Concept" is the score for the
subject that the job teaches. "Known shapes" is the score for what the model could already generate.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import transformers

from benchmarks import variations
from benchmarks.judge import CONCEPT, KNOWN, PASS_MARK, Judge
from benchmarks.variations import train

Finding = tuple[str, bool]  # a line to print, and whether it meets its target
# How much lower a score may be with a quantised base model, and then with 8-bit products.
_QUANTISED_TOLERANCE = 0.1
_PRODUCTS_TOLERANCE = 0.03
_MAX_PROBE_SHARE = 0.03  # of the training time


@dataclass(frozen=True)
class Scores:
    concept: float
    known: float

    def __str__(self) -> str:
        return f"concept {self.concept:.2f}, known shapes {self.known:.2f}"


def scores_of(judge: Judge) -> Scores:
    return Scores(concept=judge.score(CONCEPT), known=judge.score(KNOWN))


def learning(folder: Path, **params: Any) -> Iterator[Finding]:
    """Check that the demo's job teaches the concept, also on a quantised base model."""
    before = scores_of(Judge())
    yield f"No LoRA: {before}", before.concept < 0.1 and before.known > PASS_MARK
    demo = train(folder, "demo", **params)
    plain = scores_of(Judge(demo.best_lora))
    yield f"The demo: {plain}", min(plain.concept, plain.known) > PASS_MARK
    share = demo.timings["evaluating"] / demo.timings["training"]
    yield f"The probe loss adds {share:.1%} to the demo's training time", share <= _MAX_PROBE_SHARE
    for qtype in ("int8", "qfloat8", "nf4"):
        job = train(folder, qtype, config={"model": {"quantize": True, "qtype": qtype}}, **params)
        quantised = scores_of(Judge(job.best_lora))
        is_met = quantised.concept > plain.concept - _QUANTISED_TOLERANCE and quantised.known > PASS_MARK
        yield f"The base model in {qtype}: {quantised}", is_met


def products(folder: Path, **params: Any) -> Iterator[Finding]:
    """Compare true 8-bit products, which round the activations too, with 8-bit weights alone."""

    def scores_with(qtype: str, *, true_products: bool) -> Scores:
        config = {"model": {"quantize": True, "qtype": qtype, "quantized_matmul": true_products}}
        job = train(folder, f"{qtype}-{true_products}", config=config, **params)
        return scores_of(Judge(job.best_lora))

    for qtype in ("int8", "qfloat8"):
        weights_only = scores_with(qtype, true_products=False)
        with_products = scores_with(qtype, true_products=True)
        drop = max(weights_only.concept - with_products.concept, weights_only.known - with_products.known)
        yield f"{qtype} weights: {weights_only}; {qtype} products: {with_products}", drop <= _PRODUCTS_TOLERANCE


def mistakes(folder: Path, **params: Any) -> Iterator[Finding]:
    """Check that a deliberate bug in the trainer fails the pass mark."""
    for mistake in (variations.wrong_timestep, variations.wrong_normalisation):
        with mistake():
            job = train(folder, mistake.__name__, **params)
        scores = scores_of(Judge(job.best_lora))
        first, *_, last = job.probe_losses
        yield f"{mistake.__name__}: {scores}; probe loss {first:.2f} to {last:.2f}", scores.concept < PASS_MARK


def forgetting(folder: Path, **params: Any) -> Iterator[Finding]:
    """Check that the model forgets its shapes without regularisation, and forgets less with output preservation."""
    bare_job = train(folder, "bare", regularised=False, **params)
    bare = scores_of(Judge(bare_job.best_lora))
    yield f"No regularisation: {bare}", bare.known < PASS_MARK
    config = {"train": {"diff_output_preservation": True}}
    preserving_job = train(folder, "preserved", config=config, regularised=False, **params)
    preserved = scores_of(Judge(preserving_job.best_lora))
    slowdown = preserving_job.timings["training"] / bare_job.timings["training"]
    text = f"Output preservation instead: {preserved}; a step takes {slowdown:.1f} times as long"
    yield text, preserved.known > bare.known


def masking(folder: Path, **params: Any) -> Iterator[Finding]:
    """Check that a stamp on every picture is learned, unless a mask hides it."""
    pictures, masks = variations.write_stamped(folder)
    for name, dataset in {"unmasked": {}, "masked": {"mask_path": str(masks)}}.items():
        job = train(folder, name, dataset=dataset, dataset_path=str(pictures), **params)
        judge = Judge(job.best_lora)
        stamp = statistics.fmean(map(variations.stamp_strength, judge.generate(CONCEPT), CONCEPT))
        concept = judge.score(CONCEPT)
        text = f"A stamp, {name}: stamp strength {stamp:.2f}, concept {concept:.2f}"
        if name == "masked":
            yield text, stamp < 0.1 and concept > PASS_MARK
        else:
            yield text, stamp > 0.5


EXPERIMENTS = {each.__name__: each for each in (learning, products, mistakes, forgetting, masking)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=EXPERIMENTS, nargs="+", default=list(EXPERIMENTS), help="run only these experiments"
    )
    parser.add_argument("--seed", type=int, default=42, help="the seed of every training job")
    options = parser.parse_args()
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()
    missed = False
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            for text, is_met in EXPERIMENTS[name](Path(folder), seed=options.seed):
                print(text if is_met else f"{text}  MISSED", flush=True)
                missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
