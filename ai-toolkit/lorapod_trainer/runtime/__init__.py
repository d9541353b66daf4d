"""The process's surroundings: imports, devices, other ranks, weight files and reporting."""
