"""Fitting a job to a machine, by arithmetic alone."""
