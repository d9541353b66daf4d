"""How well the scores choose a save: `python -m benchmarks.likeness`."""
