"""Running a job: planning, building its parts, resuming, and using several GPUs."""
