"""The packing of a job's local files for a remote worker."""
