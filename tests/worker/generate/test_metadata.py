import json
from pathlib import Path

import pytest

from tests.support.metadata import MARK, METADATA


@pytest.mark.long
def test_metadata_is_in_the_progress_and_the_result_but_in_no_picture(worker):
    result = worker.generate(metadata=METADATA, sample_steps=1)

    folder = Path(result["folder"])
    stored = json.loads((folder / "result.json").read_text())
    assert all(reply["metadata"] == METADATA for reply in [result, stored, *worker.updates])
    assert (worker.updates[0]["fraction"], worker.updates[-1]["fraction"]) == (0, 0.99)
    assert [path.name for path in folder.iterdir() if MARK.encode() in path.read_bytes()] == ["result.json"]
