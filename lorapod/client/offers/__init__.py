"""The steps from a request to an offer. `draft.py` has the shared ones, and each place to run a job has a module."""
