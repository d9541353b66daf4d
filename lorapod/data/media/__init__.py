"""Decoding pictures and clips as a viewer shows them. Nothing here knows of datasets."""
