"""Captions before training: choosing the items, having a worker caption them, and writing the files."""
