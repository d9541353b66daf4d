import subprocess
import sys

import pytest

from lorapod.core.files import atomic_path, atomic_write, remove_partials
from lorapod.core.settings import Settings
from lorapod.run_state import scratch

DIES_WHILE_WRITING = """
import os, pathlib, sys
from lorapod.core.files import atomic_write
pathlib.Path.replace = lambda *arguments: os._exit(0)
atomic_write(pathlib.Path(sys.argv[1]), b"unfinished")
"""


def die_while_writing(path):
    subprocess.run([sys.executable, "-c", DIES_WHILE_WRITING, str(path)], check=True)
    assert list(path.parent.glob(".*.partial"))


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new folder" / "file"
    atomic_write(path, b"old", durable=True)

    with pytest.raises(RuntimeError), atomic_path(path) as partial:
        partial.write_bytes(b"new")
        raise RuntimeError

    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_an_unfinished_preview_is_removed_from_a_jobs_folder(tmp_path):
    die_while_writing(tmp_path / "samples" / "preview.jpg")
    remove_partials(tmp_path)
    assert list((tmp_path / "samples").iterdir()) == []


def test_an_unfinished_entry_is_removed_from_the_encoder_cache():
    with scratch.encoder_cache(Settings.from_env()) as cache:
        die_while_writing(cache / "entry")
    assert list(cache.iterdir()) == []
