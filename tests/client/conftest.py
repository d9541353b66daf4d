import pytest

from tests.client.fakes import IMAGE, FakeWorld


@pytest.fixture
def world(monkeypatch):
    """An in-memory RunPod, store and clock. The client polls every 3 seconds, and waits 60 for a lost reply."""
    monkeypatch.setenv("RUNPOD_API_KEY", "unused")
    monkeypatch.setenv("LORAPOD_IMAGE", IMAGE)
    return FakeWorld()
