"""Generating pictures and clips from a model and a prompt. Nothing here needs a training job."""
