"""The stages of the `generate` action. `run.py` lists them."""
