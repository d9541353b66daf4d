import pytest

from lorapod import scratch
from lorapod.errors import JobError
from lorapod.settings import Settings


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
        gone = write(job, "job.yaml", "dataset/a.png") + write(cache, "a.safetensors")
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


def test_a_live_jobs_files_stay_until_it_ends():
    settings = Settings.from_env()
    dataset = settings.workspace / "dataset"
    with scratch.job_folder(settings, "live", [dataset]) as job, scratch.encoder_cache(settings) as cache:
        files = write(job, "job.yaml") + write(cache, "a.safetensors") + write(dataset, "sub/_latent_cache/a")
        assert scratch.cleanup(settings) == 0
        assert all(path.exists() for path in files)
        with pytest.raises(JobError, match="already running"), scratch.job_folder(settings, "live", []):
            pass
    scratch.cleanup(settings)
    assert not any(path.exists() for path in files)
