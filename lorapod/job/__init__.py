"""The `train` action: from a checked request to its result."""
