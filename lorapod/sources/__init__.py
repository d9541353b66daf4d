"""Bringing a dataset to a folder on this machine, from wherever it is."""
