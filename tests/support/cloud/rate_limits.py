"""RunPod's limits on the number of requests."""

import collections
import math
import threading
import time

_QUEUE_LIMITS = {"run": 1000, "status": 2000, "cancel": 100}  # for each endpoint, in ten seconds


class RateLimits:
    def __init__(self):
        self.now = time.monotonic  # A test with a clock of its own replaces this.
        self.rest_per_minute = math.inf  # RunPod publishes no figure. Its example is 60.
        self.refused = 0
        self._accepted = collections.defaultdict(collections.deque)
        self._lock = threading.Lock()

    def pause_for(self, path):
        """Count a request. Return 0 if it is allowed, and otherwise the seconds for its Retry-After."""
        match path:
            case ["ai", "v2", endpoint, operation, *_] if operation in _QUEUE_LIMITS:
                return self._pause((endpoint, operation), _QUEUE_LIMITS[operation], 10)
            case ["v2", *_]:
                return self._pause("rest", self.rest_per_minute, 60)
        return 0

    def _pause(self, kind, allowed, seconds):
        with self._lock:
            now = self.now()
            times = self._accepted[kind]
            while times and times[0] <= now - seconds:
                times.popleft()
            if len(times) < allowed:
                times.append(now)
                return 0
            self.refused += 1
            return math.ceil(times[0] + seconds - now)
