"""The ai-toolkit job file: its schema, and how one is read, written and built from a request."""
