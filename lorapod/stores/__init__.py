"""Where results and checkpoints outlive the worker: a folder, S3 or the Hugging Face Hub."""
