import os

import pytest

from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.run_state import scratch


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x" * 100)
    return [root / name for name in names]


def test_cleanup_removes_what_can_be_made_again_and_nothing_else(tmp_path):
    settings = Settings.from_env()
    workspace = settings.workspace
    with (
        scratch.job_folder(settings, "done", [tmp_path / "elsewhere"]) as job,
        scratch.encoder_cache(settings) as cache,
    ):
        gone = write(job, "job.yaml", "left/by/a/kill.png") + write(cache, "a.safetensors")
    gone += write(workspace, "dataset/_latent_cache/a.safetensors", "a/b/c/_t_e_cache/a", "a/b/.aitk_size.json")
    gone += write(tmp_path, "elsewhere/deep/_latent_cache/a.safetensors")
    kept = write(
        workspace,
        "dataset/a.png",
        "dataset/_controls/a.png",
        "job.yaml",
        "output/x/x.safetensors",
        "output/x/config.yaml",
        "output/x/optimizer.pt",
        ".lorapod/weights/a--b/vae/config.json",
        ".lorapod/compiled/kernel",
    )
    kept += write(tmp_path, "elsewhere/a.png", "unrelated/_latent_cache/a", "base/transformer/config.json")
    (workspace / "link").symlink_to(tmp_path / "unrelated")
    (workspace / "_t_e_cache").symlink_to(tmp_path / "base")
    (job / "model").symlink_to(tmp_path / "base")

    assert 700 <= scratch.cleanup(settings) < 1100
    assert [path for path in gone if path.exists()] == []
    assert [path for path in kept if not path.exists()] == []
    assert scratch.cleanup(settings) == 0


def test_a_jobs_downloads_go_when_it_ends():
    with scratch.job_folder(Settings.from_env(), "done", []) as job:
        download, job_file = write(job, "dataset/a.png", "job.yaml")
    assert (download.exists(), job_file.exists()) == (False, True)


def test_the_cache_keeps_to_its_cap_by_giving_up_the_longest_unused(monkeypatch):
    monkeypatch.setenv("LORAPOD_CACHE_GB", "250e-9")
    settings = Settings.from_env()
    with scratch.encoder_cache(settings) as cache:
        entries = write(cache, "new", "newer", "old", "older", ".torn.partial")
        for path, age in zip(entries, (3, 4, 2, 1, 5), strict=True):
            os.utime(path, (age, age))
        with scratch.encoder_cache(settings):
            pass
        assert all(path.exists() for path in entries)  # a job is using them
    assert sorted(path.name for path in cache.iterdir()) == ["new", "newer"]


def test_a_live_jobs_files_stay_until_it_ends():
    settings = Settings.from_env()
    dataset = settings.workspace / "dataset"
    with scratch.job_folder(settings, "live", [dataset]) as job, scratch.encoder_cache(settings) as cache:
        files = (
            write(job, "job.yaml", "plain/_latent_cache/a")
            + write(cache, "a.safetensors")
            + write(dataset, "sub/_latent_cache/a")
        )
        assert scratch.cleanup(settings) == 0
        assert all(path.exists() for path in files)
        with pytest.raises(JobError, match="already running"), scratch.job_folder(settings, "live", []):
            pass
    scratch.cleanup(settings)
    assert not any(path.exists() for path in files)


def test_a_serverless_worker_keeps_only_its_last_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "http://127.0.0.1/unused")
    settings = Settings.from_env()
    stored, changed, other = write(tmp_path, "out/a/stored", "out/b/changed", "out/b/other")
    with scratch.job_folder(settings, "live", []) as live:
        with scratch.job_folder(settings, "first", []) as first:
            scratch.release(first, [stored.parent, stored, changed.parent, changed])
        os.utime(changed, (1, 1))
        os.utime(first / "datasets.json", (1, 1))
        for number in range(scratch.KEPT_JOBS + 1):
            assert stored.exists()
            with scratch.job_folder(settings, f"later-{number}", []):
                pass
        assert [path.exists() for path in (first, stored.parent, changed, other, live)] == [
            False,
            False,
            True,
            True,
            True,
        ]


@pytest.mark.parametrize("trains_on", [False, True])
def test_released_files_outlast_their_job_only_if_a_later_one_trains_on_from_them(tmp_path, trains_on):
    """A later request of the same name may also be refused, or only return the stored result."""
    settings = Settings.from_env()
    stored, replayed = write(tmp_path, "out/stored", "out/replayed")
    with scratch.job_folder(settings, "job", []) as folder:
        scratch.release(folder, [stored])
    with scratch.job_folder(settings, "job", []) as folder:
        if trains_on:
            scratch.take_back(folder)
        scratch.release(folder, [replayed])

    scratch.cleanup(settings)

    assert (stored.exists(), replayed.exists()) == (trains_on, False)
