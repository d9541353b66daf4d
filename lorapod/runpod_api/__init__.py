"""RunPod's REST API, job queue, GPU catalogue and prices."""
