"""RunPod as a caller meets it: the endpoint API, REST v2 and the catalogue."""
