"""The `train` action. `run.py` shows the whole job."""
