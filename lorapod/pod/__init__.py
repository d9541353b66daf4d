"""What runs on a rented pod: one job, and then the pod's own removal."""
