"""Generating pictures and clips."""
