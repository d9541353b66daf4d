"""A job's fingerprint and its scratch folders."""
