import numpy as np
import pytest
import safetensors.numpy

from lorapod.formats import checkpoint, records


@pytest.mark.parametrize(
    "field", ['"seconds": NaN', '"usd_per_hour": 1e999', f'"progress": {{"a": {"[" * 200}{"]" * 200}}}'], ids=range(3)
)
def test_an_attempt_with_a_non_finite_number_or_deep_nesting_counts_as_damaged(field):
    def parse_with(extra_field):
        content = f'{{"format": 1, "id": "a", {extra_field}}}'
        return records.parse_record(records.StoredAttempt, "key", {"key": content.encode()})

    assert parse_with('"seconds": 1').seconds == 1
    assert parse_with(field) is None


@pytest.mark.parametrize(("step", "fingerprint", "state"), [("4", {}, {}), (4, [], {}), (4, {}, None)])
def test_a_checkpoint_with_wrong_types_counts_as_damaged_despite_its_checksum(step, fingerprint, state, tmp_path):
    arrays = {"w": np.ones(2, np.uint8)}
    metadata = checkpoint.checkpoint_metadata(step, fingerprint, state, arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "file", metadata)
    assert checkpoint.read_checkpoint(tmp_path / "file") is None
