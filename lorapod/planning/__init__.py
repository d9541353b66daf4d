"""Fitting a job to a machine, by arithmetic alone.

`job_plan` describes the job as a `workload`. `planner` asks `search` for the fastest of the `setups` that fits, by the
models in `memory`, `timing`, `encoders` and `replay`. `explain` gives the reasons, and `diagnosis` says what to change
if nothing fits. `start` and `quote` estimate the whole job's time.
"""
