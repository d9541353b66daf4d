"""Packing a job's files for a remote worker."""
