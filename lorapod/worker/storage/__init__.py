"""The worker's use of a job's store: the lease on the job's name, uploads, and restoring earlier work."""
