"""The action `generate` as a job. It shares the drivers, the guard and the choice of GPUs with training.

Each request is a job with a new name, so it has a folder of its own in the store and in the output folder. Its record
is kept apart from those of the training jobs.
"""
