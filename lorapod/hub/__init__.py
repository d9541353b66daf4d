"""Calls to the Hugging Face Hub, and its errors and timeouts."""
