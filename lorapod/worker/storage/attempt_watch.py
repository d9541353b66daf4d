"""What one attempt has seen of the others at its job's name, and whether their workers are still running.

Two machines' clocks may differ by any amount, so the times in a record decide nothing. A worker is known to run when
its record changes. It counts as lost when its record has stayed the same for long enough on this machine's own clock.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lorapod.formats.records import DELETED, StoredAttempt

LANDING_SHARE = 0.1  # of a fence, for a request that was already complete when its upload was cut short


@dataclass(kw_only=True)
class _Sighting:
    attempt: StoredAttempt
    first_seen: float  # when this version of the record was first read, on the monotonic clock
    is_news: bool  # this version was written after the watch began
    unchanged_seconds: float = 0


class AttemptWatch:
    """The records of the other attempts, by their keys in the store."""

    def __init__(self, least_fence_seconds: float) -> None:
        self._least_fence_seconds = least_fence_seconds
        self._sightings: dict[str, _Sighting] = {}
        self._has_looked = False
        self._claimed_at = 0.0
        self._displaced_ids: set[str] = set()

    @property
    def attempts(self) -> list[StoredAttempt]:
        """List the attempts, with the latest claim last."""
        return sorted((sighting.attempt for sighting in self._sightings.values()), key=lambda attempt: attempt.rank)

    @property
    def shows_deletion(self) -> bool:
        """Tell whether a deletion has claimed the name since the watch began."""
        return any(sighting.is_news and sighting.attempt.ended == DELETED for sighting in self._sightings.values())

    def update(
        self, listed_keys: Collection[str], attempts: Mapping[str, StoredAttempt], *, started: float, ended: float
    ) -> bool:
        """Take in a reading of the store that lasted from `started` to `ended`. Return whether an attempt is new."""
        has_newcomer = self._has_looked and not attempts.keys() <= self._sightings.keys()
        for key, attempt in attempts.items():
            sighting = self._sightings.get(key)
            if sighting and sighting.attempt == attempt:
                sighting.unchanged_seconds = started - sighting.first_seen
            else:
                self._sightings[key] = _Sighting(attempt=attempt, first_seen=ended, is_news=self._has_looked)
        self._sightings = {key: sighting for key, sighting in self._sightings.items() if key in listed_keys}
        self._has_looked = True
        return has_newcomer

    def note_claim(self, claimed_at: float) -> None:
        """Record when the watcher's own claim was in the store. Call it after a reading that followed the claim."""
        self._claimed_at = claimed_at
        self._displaced_ids = {attempt.id for attempt in self.attempts}

    def uploads_end(self) -> float:
        """Return the time by which the last upload of the attempts that were there at the claim must have arrived."""
        displaced = [attempt for attempt in self.attempts if attempt.id in self._displaced_ids]
        fences = [self._fence_seconds(attempt) for attempt in displaced if not self.is_over(attempt)]
        return self._claimed_at + (1 + LANDING_SHARE) * max(fences, default=0)

    def is_over(self, attempt: StoredAttempt) -> bool:
        """Tell whether an attempt has ended or is lost. A lost worker that still runs has stopped its uploads."""
        if attempt.ended:
            return True
        silence = attempt.beat_seconds + 2 * self._fence_seconds(attempt)
        return self._sighting_of(attempt).unchanged_seconds > silence

    def is_running(self, attempt: StoredAttempt) -> bool:
        """Tell whether an attempt has shown that it runs. At first it is neither known to run nor to be over."""
        return self._sighting_of(attempt).is_news and not self.is_over(attempt)

    def needs_reading(self, key: str) -> bool:
        """Tell whether a record may still change in a way that matters. One without a claim may yet make one."""
        sighting = self._sightings.get(key)
        if sighting is None:
            return True
        attempt = sighting.attempt
        return not (attempt.ended or (attempt.claim and self.is_over(attempt)))

    def _fence_seconds(self, attempt: StoredAttempt) -> float:
        return max(attempt.fence_seconds, self._least_fence_seconds)

    def _sighting_of(self, attempt: StoredAttempt) -> _Sighting:
        return next(sighting for sighting in self._sightings.values() if sighting.attempt is attempt)
