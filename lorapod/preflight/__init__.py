"""Checking a request and its dataset, planning it and quoting it. The worker and the client share this."""
