"""The libraries get a job's settings, which they read when they are imported."""

from lorapod_trainer.runtime.startup import tune_libraries

tune_libraries()
