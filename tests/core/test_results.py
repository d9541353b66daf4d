import copy
import json
import pickle
from pathlib import Path

import pytest

from lorapod.core import advice
from lorapod.core.errors import JobError, Reason
from lorapod.core.notices import Notice, NoticeKind, without_kind
from lorapod.core.redact import Redactor
from lorapod.core.results import error_result, sanitise_result
from lorapod.formats import events
from lorapod.worker.dispatch import Worker
from tests.support.handler import send


def test_anything_becomes_small_strict_json():
    result = sanitise_result({"a": [float("nan"), Path("/x"), "\udcff", True, 1.5], "b": "x" * 10**6}, Redactor())
    assert result["a"] == [None, "/x", "?", True, 1.5]
    assert len(json.dumps(result)) < 70_000


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "RUNPOD_AI_API_KEY", "DISCORD_WEBHOOK_URL"]
)
def test_an_unexpected_error_is_a_result_without_secrets(monkeypatch, name):
    async def fail(request, context):
        raise KeyError("the-workers-secret the-jobs-secret")

    monkeypatch.setenv(name, "the-workers-secret")
    result = send({}, worker=Worker({"train": fail}), s3Config={"accessSecret": "the-jobs-secret"})
    assert result["status"] == "error"
    assert result["code"] == "trainer"
    assert "KeyError: '[redacted] [redacted]'" in result["error"]


def test_tokens_and_url_credentials_are_masked_but_ordinary_text_is_not(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("from-the-login-file\n")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "something-long")
    text = f"from-the-login-file hf_{'x' * 34} https://me:pw@host/a?sig=1 something-long, ok?"
    assert Redactor().text(text) == "[redacted] [redacted] https://[redacted]@host/a?[redacted] something-long, ok?"


def test_a_failure_keeps_its_reason_between_processes_and_in_a_result():
    error = JobError("store", "Any words.", Reason.LORA_NOT_STORED).followed_by("More words.")

    through_event = events.Failed.model_validate_json(events.Failed.of(error).model_dump_json()).as_error()

    for received in (through_event, pickle.loads(pickle.dumps(error))):
        assert error_result(received) == {
            "status": "error",
            "error": "Any words. More words.",
            "code": "store",
            "reason": "lora_not_stored",
        }


def test_a_warning_keeps_its_kind_until_it_becomes_json():
    warnings = [Notice(NoticeKind.LEFT_OUT_FILES, "The same words."), "The same words."]

    result = sanitise_result({"warnings": copy.deepcopy(warnings)}, Redactor())

    assert len(without_kind(result["warnings"], NoticeKind.LEFT_OUT_FILES)) == 1
    assert json.loads(json.dumps(result)) == {"warnings": ["The same words."] * 2}


def test_advice_is_in_the_words_of_the_interface_that_shows_it(monkeypatch):
    assert f"{advice.Advice.CHOOSE_ANY_GPU}" == "pass --pod auto"
    monkeypatch.setenv(advice.INTERFACE_VARIABLE, advice.CONSOLE)
    assert f"{advice.Advice.CHOOSE_ANY_GPU}" == "set GPU to auto"
