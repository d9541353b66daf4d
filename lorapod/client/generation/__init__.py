"""The steps from a `generate` request to an offer. The choice of GPUs, the drivers and the guard are training's.

Each request is a job with a new name, so it has a folder of its own in the output folder. Its record is kept apart
from those of the training jobs.
"""
