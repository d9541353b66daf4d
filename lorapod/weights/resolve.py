"""The parts that a job needs, and where each may come from, in order."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from lorapod.config.checks import has_stock_weights
from lorapod.config.schema import ModelConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings, absolute
from lorapod.formats import diffusers_folder
from lorapod.models import RECOVERY, RECOVERY_REPO, Model, Source, stock_model
from lorapod.weights import cache_dirs

ADAPTER = "assistant_lora"
CAPTIONER = "captioner"
_ADAPTER_FILE = "pytorch_lora_weights.safetensors"
_REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Origin:
    """One owner's copies of a part: those that may be on this machine, and where to download it."""

    folders: tuple[Path, ...]
    sources: tuple[Source, ...] = ()
    # Once a listing has shown that a caller's repo lacks the part, one of these files says so.
    notes: tuple[Path, ...] = ()

    @property
    def may_download(self) -> bool:
        return bool(self.sources) and not any(note.exists() for note in self.notes)


@dataclass(frozen=True)
class Part:
    name: str
    role: str  # a `ComponentRole`, or "adapter"
    origins: tuple[Origin, ...]  # a later one counts only if the earlier ones do not have the part
    file: str | None = None  # an adapter is one file; a component is a folder

    def whole_in(self, folder: Path) -> Path | None:
        if self.file is None:
            return folder if diffusers_folder.is_whole(self.role, folder) else None
        return next(filter(diffusers_folder.is_whole_safetensors, cache_dirs.children_named(folder, self.file)), None)

    def local(self, origin: Origin) -> Path | None:
        return next(filter(None, map(self.whole_in, origin.folders)), None)

    def find(self) -> Path | None:
        """Without the network. None if the part is missing, or only the Hub can say whose it is."""
        for origin in self.origins:
            if (path := self.local(origin)) or origin.may_download:
                return path
        return None

    def files_in(self, names: Iterable[str]) -> list[str]:
        if self.file is None:
            return diffusers_folder.needed_files(self.role, names)
        return [name for name in names if name.lower() == self.file.lower()][:1]

    def unit(self, source: Source) -> str:
        return _unit(source, self.file)


def parts_of(settings: Settings, model: Model, base: ModelConfig, extra: Iterable[str] = ()) -> list[Part]:
    bundle = cache_dirs.snapshots(settings, settings.cache_repo)
    # Other jobs are fingerprinted by the content of their weights, so they could not resume with another copy.
    prefer_bf16 = has_stock_weights(model, base)
    parts = []
    for name in (*model.components, *extra):
        role = model.spec.roles.get(name, name)  # an extra component is named after its role
        if name in base.model_paths:
            parts.append(Part(name, role, (Origin((absolute(base.model_paths[name]),)),)))
            continue
        is_transformer = role == "transformer"
        chosen = {
            "extras_name_or_path": None if is_transformer else base.extras_name_or_path,
            "model_path": base.name_or_path,
        }
        origins = [
            _chosen_origin(settings, field, value, name, role)
            for field, value in chosen.items()
            if value and stock_model(value) != model
        ]
        # Encoders may be the stock ones, but a caller's transformer is never swapped for another.
        if not (is_transformer and origins):
            sources = model.sources(name, prefer_bf16=prefer_bf16)
            origins.append(_origin(settings, sources, cache_dirs.below(bundle, f"{model.subfolder}/{name}")))
        parts.append(Part(name, role, tuple(origins)))
    if base.assistant_lora_path:
        parts.append(_adapter(settings, ADAPTER, bundle, base.assistant_lora_path))
    return parts


def recovery_part(settings: Settings, source: str) -> Part:
    """A bare file name that is not here is one of the stock adapters."""
    if "/" not in source and not os.path.lexists(absolute(source)):
        source = f"{RECOVERY_REPO}/{source}"
    return _adapter(settings, RECOVERY, cache_dirs.snapshots(settings, settings.cache_repo), source)


def captioner_part(settings: Settings, source: str) -> Part:
    """A whole transformers model, in a folder or at the root of a Hub repo."""
    if _REPO.fullmatch(source) and not os.path.lexists(source):
        in_bundle = cache_dirs.below(cache_dirs.snapshots(settings, settings.cache_repo), source.split("/")[1])
        return Part(CAPTIONER, "captioner", (_origin(settings, [Source(source, "")], in_bundle),))
    return Part(CAPTIONER, "captioner", (Origin((absolute(source),)),))


def find_all(parts: Iterable[Part]) -> dict[str, Path | None]:
    """Raises for a part that is missing and that no download could supply."""
    found = {}
    for part in parts:
        found[part.name] = part.find()
        if found[part.name] is None and not any(origin.sources for origin in part.origins):
            folder = part.origins[0].folders[0]
            needs = "be a complete safetensors file" if part.file else "hold its config and every safetensors shard"
            raise JobError(
                "weights", f"The {part.name} is missing or incomplete: {folder / (part.file or '')} must {needs}."
            )
    return found


def _unit(source: Source, file: str | None) -> str:
    return str(Path(source.folder, file)) if file else source.folder


def _origin(settings: Settings, sources: list[Source], first: list[Path], file: str | None = None) -> Origin:
    folders = list(first)
    for source in sources:
        folders += cache_dirs.below(cache_dirs.snapshots(settings, source.repo), source.folder)
        folders += [
            cache_dirs.download_folder(root, source.repo, _unit(source, file))
            for root in cache_dirs.download_roots(settings)
        ]
    return Origin(tuple(folders), tuple(sources))


def _chosen_origin(settings: Settings, field: str, value: str, component: str, role: str) -> Origin:
    folder = absolute(value)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return Origin(tuple(cache_dirs.below([folder], component)) or (folder / component,))
    if _REPO.fullmatch(value) and not os.path.lexists(folder):
        roots = [] if role == "transformer" else cache_dirs.download_roots(settings)
        notes = tuple(cache_dirs.download_folder(root, value, f".lacks-{component}") for root in roots)
        return replace(_origin(settings, [Source(value, component)], []), notes=notes)
    raise JobError(
        "weights",
        f"{field} {value} is neither a folder on this machine nor a Hub repo: give a folder in diffusers' "
        "layout, or owner/repo.",
    )


def _adapter(settings: Settings, part: str, bundle: list[Path], value: str) -> Part:
    """A file, a folder, `owner/repo` or `owner/repo/file`."""
    path, names = absolute(value), value.split("/")
    if os.path.lexists(path) or not _REPO.fullmatch("/".join(names[:2])) or ".." in names:
        file = path / _ADAPTER_FILE if os.path.isdir(path) else path  # noqa: PTH112
        return Part(part, "adapter", (Origin((file.parent,)),), file.name)
    source, name = Source("/".join(names[:2]), "/".join(names[2:-1])), names[-1] if names[2:] else _ADAPTER_FILE
    in_bundle = cache_dirs.below(bundle, f"{names[1]}/{source.folder}")  # under the name of its repo
    return Part(part, "adapter", (_origin(settings, [source], in_bundle, name),), name)
