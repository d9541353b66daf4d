import json
from pathlib import Path

import pytest

from lorapod.redact import Redactor
from lorapod.results import publishable
from lorapod.worker.dispatch import Worker
from tests.support.handler import send


def test_anything_becomes_small_strict_json():
    result = publishable({"a": [float("nan"), Path("/x"), "\udcff", True, 1.5], "b": "x" * 10**6}, Redactor())
    assert result["a"] == [None, "/x", "?", True, 1.5]
    assert len(json.dumps(result)) < 70_000


@pytest.mark.parametrize("name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "RUNPOD_AI_API_KEY", "DISCORD_WEBHOOK_URL"])
def test_an_unexpected_error_is_a_result_without_secrets(monkeypatch, name):
    async def fail(request, context):
        raise KeyError("the-workers-secret the-jobs-secret")

    monkeypatch.setenv(name, "the-workers-secret")
    result = send({}, worker=Worker({"train": fail}), s3Config={"accessSecret": "the-jobs-secret"})
    assert (result["status"], result["code"]) == ("error", "trainer")
    assert "KeyError: '[redacted] [redacted]'" in result["error"]


def test_what_is_masked(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("from-the-login-file\n")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "something-long")
    text = f"from-the-login-file hf_{'x' * 34} https://me:pw@host/a?sig=1 something-long, ok?"
    assert Redactor().text(text) == "[redacted] [redacted] https://[redacted]@host/a?[redacted] something-long, ok?"
