"""Stores, where results and checkpoints outlive the worker: a folder, an S3 bucket or the Hugging Face Hub."""
