"""Runs job files in order as one of torchrun's processes. OUT_OF_MEMORY names a job, a rank and a pass."""

import itertools
import os
import sys
from pathlib import Path

from lorapod_trainer import cli
from lorapod_trainer.runtime import startup

startup.import_training()
import torch  # noqa: E402

from lorapod_trainer.train.forward_backward import ForwardBackward  # noqa: E402

rank, run_pass = os.environ["RANK"], ForwardBackward.run_pass


def failing(self, batch):
    if os.environ.get("OUT_OF_MEMORY") == f"{job} {rank} {next(passes)}":
        raise torch.OutOfMemoryError("CUDA out of memory")
    blocks = self.denoiser.family.blocks_of(self.denoiser.transformers[batch.expert])
    weight = next(module.weight for module in blocks[0].modules() if hasattr(module, "packed"))
    held = weight.to_local().numel() / weight.numel() if hasattr(weight, "to_local") else 1
    Path(f"{job}.{rank}.held").write_text(f"{len(batch.latents)} {held}")
    return run_pass(self, batch)


ForwardBackward.run_pass = failing
for job in sys.argv[1:]:
    passes = itertools.count(1)
    if code := cli.main([job]):
        sys.exit(code)
