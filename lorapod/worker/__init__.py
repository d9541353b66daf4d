"""The worker: it takes a request from the RunPod SDK or a local process, and runs the action that it names."""
