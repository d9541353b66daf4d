"""The web console: a FastAPI app on the Python client, with no job logic of its own."""
