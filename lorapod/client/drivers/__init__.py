"""The drivers, which start, poll and stop one run of a job: on this computer, on an endpoint or on a pod."""
