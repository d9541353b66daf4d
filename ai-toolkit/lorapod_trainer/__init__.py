"""lorapod's trainer, on diffusers and peft. The only package that imports torch."""

from lorapod_trainer.runtime.remote_code import forbid_hub_kernels

# Every way into the trainer runs this file first: run.py, the captioner, each GPU's process, and the benchmarks.
forbid_hub_kernels()
