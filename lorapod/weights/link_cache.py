"""Where a single file from a link is kept. No name here shows the link, which may hold a secret."""

import hashlib
import re
from pathlib import Path

from lorapod.core.settings import Settings
from lorapod.weights.cache_dirs import download_folder, download_roots

FILE_NAME = "model.safetensors"
_LINKS = "links"  # in place of a repo's name, which always has a slash
# The parameters with which S3, CloudFront, Google, Azure and Civitai sign a link.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|signature|expires|policy|key-pair-id|sig|s[et]|token)=[^&]*&?",
    re.IGNORECASE,
)


def content_key(link: str, version: str | None, size: int) -> str:
    """Name a link's content. A link that was signed again keeps the name, and a file that was replaced gets another.

    A token may also choose the file, so the signature is left out only beside an ETag.
    """
    has_etag = version is not None and version.startswith('"')
    address = _SIGNATURE.sub("", link) if has_etag else link
    return _digest(f"{address} {version} {size}")


def content_folder(root: Path, key: str) -> Path:
    return download_folder(root, _LINKS, key)


def pointer_file(root: Path, link: str) -> Path:
    """Name the file that holds the `content_key` that exactly this link last led to."""
    return root / _LINKS / f".{_digest(link)}.link"


def last_folders(settings: Settings, link: str) -> tuple[Path, ...]:
    """List the folders that may hold what a link last led to, the latest first."""
    pointers = [pointer_file(root, link) for root in download_roots(settings)]
    found = sorted(filter(Path.is_file, pointers), key=lambda pointer: -pointer.stat().st_mtime)
    return tuple(pointer.with_name(pointer.read_text()) for pointer in found)


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:32]
