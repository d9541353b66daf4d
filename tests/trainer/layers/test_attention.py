"""Padded text, and the choice of an attention backend."""

import pytest
import torch
import torch.nn.functional as F

from lorapod.formats.plan import Plan, padded_length
from lorapod_trainer.layers import attention
from lorapod_trainer.layers.attention import Attention, Padding
from lorapod_trainer.model.attention_timing import AttentionShape, relative_error, with_fastest
from tests.support import small

CPU = torch.device("cpu")
SHAPE = AttentionShape(items=2, image_tokens=300, text_tokens=20, padding_tokens=64, heads=3, head_width=32)


def varlen_by_definition(query, key, value, query_starts, key_starts, longest_query, longest_key):
    """Compute what torch documents for `varlen_attn`, which has no CPU kernel."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    outputs = []
    query_lengths, key_lengths = (starts.diff().tolist() for starts in (query_starts, key_starts))
    assert all(0 < length <= longest_query for length in query_lengths)
    assert all(0 < length <= longest_key for length in key_lengths)
    for sequence in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        parts = (tensor.transpose(0, 1) for tensor in sequence)
        outputs.append(F.scaled_dot_product_attention(*parts).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("backend", [None, "math", "varlen"])
@pytest.mark.parametrize("key", ["qwen_image", "qwen_image_edit_2509", "qwen_image_21"])
def test_padding_changes_neither_the_loss_nor_a_gradient(monkeypatch, key, backend):
    monkeypatch.setattr(attention, "varlen_attn", varlen_by_definition)
    padded, plain = small.stepper(key, padded_text=True, attention=backend), small.stepper(key)
    for options in ({"text": 15}, {"text": 104, "items": 2}):
        torch.testing.assert_close(small.outcome(padded, **options), small.outcome(plain, **options))


@pytest.mark.parametrize("backend", [None, "varlen"])
@pytest.mark.parametrize("queries", [7, 12])
def test_the_queries_may_be_fewer_than_the_keys(monkeypatch, backend, queries):
    monkeypatch.setattr(attention, "varlen_attn", varlen_by_definition)
    query, key, value = (torch.randn(2, tokens, 2, 8) for tokens in (queries + 5, 17, 17))
    text_lengths = [1, 4]
    text_mask = torch.arange(5) < torch.tensor(text_lengths)[:, None]
    output = Attention(backend)(query, key, value, Padding.of(text_mask, 12, query.dtype, image_queries=queries))
    for item, text in enumerate(text_lengths):
        real = (query[item, : queries + text], key[item, : 12 + text], value[item, : 12 + text])
        expected = Attention(backend)(*(tensor[None] for tensor in real))[0]
        torch.testing.assert_close(output[item, : queries + text], expected)


def test_photos_of_any_usual_aspect_share_few_padded_lengths():
    totals = {tokens + padded_length(tokens, 60) for tokens in range(3950, 4097)}
    assert totals == {4096, 4224}
    assert padded_length(1024, 128) > 128


@pytest.mark.parametrize("backend", ["flash", "math", "varlen"])
def test_a_right_backend_passes_the_check_in_bf16(monkeypatch, backend):
    monkeypatch.setattr(attention, "varlen_attn", varlen_by_definition)
    assert 0 < relative_error(Attention(backend), SHAPE, torch.bfloat16, CPU) < 0.01


def _attends_to_padding(query, key, value, padding):
    return Attention()(query, key, value)


def _wrong_key_gradient(query, key, value, padding):
    return Attention()(query, 2 * key - key.detach(), value, padding)


def _one_nan_gradient(query, key, value, padding):
    def spoil(gradient):
        gradient[-1, -1, -1, -1] = torch.nan

    value.register_hook(spoil)
    return Attention()(query, key, value, padding)


@pytest.mark.parametrize("backend", [_attends_to_padding, _wrong_key_gradient, _one_nan_gradient])
def test_a_wrong_backend_fails_the_check(backend):
    assert not relative_error(backend, SHAPE, torch.bfloat16, CPU) < 0.5


@pytest.mark.parametrize(
    ("timings", "chosen", "spare"),
    [
        ({"cudnn": 1.0, "flash": 1.6, "efficient": 3.0}, "cudnn", "flash"),
        ({"cudnn": 1.0, "flash": 0.99, "efficient": 3.0}, "cudnn", "flash"),
        ({"cudnn": 1.0, "flash": 0.8, "efficient": 3.0}, "flash", "efficient"),
        ({"varlen": 1.0, "cudnn": 1.1, "efficient": 3.0}, "varlen", "efficient"),
        ({"efficient": 3.0}, "efficient", None),
        ({}, None, None),
    ],
    ids=["first_is_fastest", "near_tie", "later_is_fastest", "padded", "only_one", "none"],
)
def test_the_plan_reports_the_fastest_backend_and_a_spare_one(timings, chosen, spare):
    plan = with_fastest(Plan(device="cuda:0", dtype="bf16"), timings)
    assert (plan.attention, plan.spare_attention) == (chosen, spare)
    assert all(f"{backend} {1000 * seconds:.2f} ms" in plan.reasons[0] for backend, seconds in timings.items())
