"""Dataset readers, shared by the worker and the trainer so that what is checked is what is trained."""
