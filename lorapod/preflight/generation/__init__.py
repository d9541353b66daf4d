"""Checking, planning and quoting a `generate` request. The worker and the client share this."""
