import numpy as np
import pytest
import safetensors.numpy

from lorapod.formats import checkpoint, records


@pytest.mark.parametrize(
    "field", ['"seconds": NaN', '"usd_per_hour": 1e999', f'"progress": {{"a": {"[" * 200}{"]" * 200}}}'], ids=range(3)
)
def test_an_absurd_attempt_counts_as_damaged(field):
    def parse(more):
        return records.parse(records.Attempt, "key", {"key": f'{{"format": 1, "id": "a", {more}}}'.encode()})

    assert (parse('"seconds": 1').seconds, parse(field)) == (1, None)


@pytest.mark.parametrize("content", [("4", {}, {}), (4, [], {}), (4, {}, None)])
def test_a_good_checksum_does_not_make_a_checkpoint(content, tmp_path):
    arrays = {"w": np.ones(2, np.uint8)}
    safetensors.numpy.save_file(arrays, tmp_path / "file", checkpoint.metadata_of(*content, arrays))
    assert checkpoint.read_checkpoint(tmp_path / "file") is None
