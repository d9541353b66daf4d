"""The folders in which a Hub repo's files may already be, and those that downloads go to."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lorapod.core.files import locked
from lorapod.core.settings import Settings


def children_named(folder: Path, name: str) -> list[Path]:
    """In any letter case, as RunPod's cache may lower it; the exact spelling comes first."""
    try:
        matches = [child for child in folder.iterdir() if child.name.lower() == name.lower()]
    except OSError:
        return []
    return sorted(matches, key=lambda child: (child.name != name, child.name))


def below(folders: Iterable[Path], relative: str) -> list[Path]:
    found = list(folders)
    for name in Path(relative).parts:
        found = [child for folder in found for child in children_named(folder, name)]
    return found


def snapshots(settings: Settings, repo: str) -> list[Path]:
    """The repo's main branch in the volume's Hub cache, then in the user's."""
    found = []
    for cached in below((settings.volume_cache, settings.hub_cache), f"models--{repo.replace('/', '--')}"):
        try:
            found += below([cached], f"snapshots/{(cached / 'refs' / 'main').read_text().strip()}")
        except (OSError, ValueError):  # no ref: the repo was fetched by commit
            found += sorted(cached.glob("snapshots/*/"), key=lambda path: -path.stat().st_mtime)[:1]
    return found


def download_roots(settings: Settings) -> list[Path]:
    """In order of preference. The volume comes first, as it may outlive the worker."""
    on_volume = [settings.volume / "lorapod" / "weights"] if settings.volume.is_dir() else []
    return [*on_volume, settings.hf_home / "lorapod", settings.state / "weights"]


def download_folder(root: Path, repo: str, unit: str) -> Path:
    """Where one component or adapter lands, whole or not at all."""
    return root / repo.lower().replace("/", "--") / (unit.replace("/", "--") or "root")


@contextlib.contextmanager
def in_use(settings: Settings, paths: Iterable[Path]) -> Iterator[None]:
    """Keep those of `paths` that we downloaded from being evicted, and mark them as just used."""
    roots = download_roots(settings)
    with contextlib.ExitStack() as stack:
        for path in paths:
            folder = path if path.is_dir() else path.parent
            if folder.parent.parent in roots:
                with contextlib.suppress(OSError):  # a volume may be read-only, and is never evicted
                    stack.enter_context(locked(folder, shared=True))
                    os.utime(folder)
        yield
