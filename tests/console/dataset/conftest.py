import pytest

from lorapod.console.dataset import ConsoleDataset


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ConsoleDataset(tmp_path / "console/dataset")
