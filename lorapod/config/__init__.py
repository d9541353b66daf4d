"""The schemas of a request and of a job file, the presets, and the checks on them."""
