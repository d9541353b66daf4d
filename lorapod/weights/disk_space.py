"""Choosing a disk for a download, and making room on it."""

import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from lorapod.core.files import is_writable, locked, total_size
from lorapod.core.settings import Settings
from lorapod.weights.cache_dirs import download_roots

log = logging.getLogger(__name__)
SPARE_BYTES = 8 * 2**30  # left free for the job's caches and saves


def roots_with_room(settings: Settings, needed: Callable[[Path], int]) -> Iterator[Path]:
    """Yield the writable roots that can take `needed(root)` more bytes. Those that need no eviction come first."""
    writable = [root for root in download_roots(settings) if is_writable(root)]
    with_room = [root for root in writable if _shortfall(root, needed(root)) <= 0]
    yield from with_room
    for root in writable:
        if root in with_room or is_on_network_volume(settings, root):  # nothing is ever evicted from a volume
            continue
        if _evict(root, _shortfall(root, needed(root))):
            yield root


def is_on_network_volume(settings: Settings, root: Path) -> bool:
    """Check the device too: if only the model cache is mounted, the volume's folder is on the container's disk."""
    return root.is_relative_to(settings.volume) and root.stat().st_dev != Path("/").stat().st_dev


def _shortfall(root: Path, needed: int) -> int:
    return needed + SPARE_BYTES - shutil.disk_usage(root).free


def _evict(root: Path, shortfall: int) -> bool:
    """Remove downloads that no job is using, longest unused first, and only if that frees enough."""
    folders = sorted(root.glob("*/*/"), key=lambda folder: folder.stat().st_mtime)
    idle = {folder: total_size(folder) for folder in folders if _is_idle(folder)}
    if sum(idle.values()) < shortfall:
        return False
    for folder, size in idle.items():
        if shortfall <= 0:
            break
        with locked(folder, wait=False) as held:
            if held:
                log.info("Removing %s to make room", folder)
                shutil.rmtree(folder)
                shortfall -= size
    return shortfall <= 0


def _is_idle(folder: Path) -> bool:
    with locked(folder, wait=False) as held:
        return held
