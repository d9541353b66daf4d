import asyncio
import time

import pytest

from lorapod.core.retries import RetryPolicy, TransientError

POLICY = RetryPolicy(first_pause=1, longest_pause=4, tries=6)


@pytest.fixture
def pauses(monkeypatch):
    """Record each sleep, and advance the clock by it in place of sleeping."""
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(pauses))
    return pauses


def run_until_it_gives_up(**details):
    def fail():
        raise TransientError(ConnectionError("busy"), **details)

    with pytest.raises(ConnectionError, match="busy"):
        POLICY.call(fail)


def test_pauses_double_up_to_the_longest(pauses):
    run_until_it_gives_up()
    assert pauses == pytest.approx([1, 2, 4, 4, 4], rel=0.25)


def test_the_last_try_starts_at_the_deadline(pauses):
    run_until_it_gives_up(deadline=5)
    assert sum(pauses) == pytest.approx(5)


def test_retry_after_is_waited_for_unless_it_passes_the_deadline(pauses):
    run_until_it_gives_up(retry_after=20, deadline=50)
    assert pauses == [20, 20]


def test_other_errors_are_not_retried(pauses):
    with pytest.raises(ZeroDivisionError):
        POLICY.call(lambda: 1 / 0)
    assert pauses == []


def test_a_cancel_ends_an_asynchronous_try():
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(POLICY.call_async(lambda: asyncio.sleep(60)), 0.01))
