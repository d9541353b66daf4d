"""The GPUs, RAM and cores of a machine."""
