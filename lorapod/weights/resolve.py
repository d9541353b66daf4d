"""The parts that a job needs, and where each may come from, in order."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorapod.config.checks import has_stock_weights
from lorapod.config.distilled import distilled_source
from lorapod.config.schema import ModelConfig
from lorapod.config.single_files import is_single_file, local_file, transformer_sources
from lorapod.core import urls
from lorapod.core.errors import JobError
from lorapod.core.hub_files import MAIN, hub_file_of
from lorapod.core.settings import Settings, absolute_path
from lorapod.formats import diffusers_folder
from lorapod.formats.model_file import ModelFile
from lorapod.models import DISTILLED, RECOVERY, RECOVERY_REPO, Model, Source, stock_model
from lorapod.weights import cache_dirs, link_cache
from lorapod.weights.single_file import read_local_file

ADAPTER = "assistant_lora"
CAPTIONER = "captioner"
SCORE_MODEL = "score_model"
_ADAPTER_FILE = "pytorch_lora_weights.safetensors"
_REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Origin:
    """One owner's copies of a part: those that may be on this machine, and where to download it."""

    folders: tuple[Path, ...]
    sources: tuple[Source, ...] = ()
    # Once a listing has shown that a caller's repo lacks the part, one of these files says so.
    absence_markers: tuple[Path, ...] = ()

    @property
    def may_download(self) -> bool:
        return bool(self.sources) and not any(marker.exists() for marker in self.absence_markers)


@dataclass(frozen=True)
class Link:
    """A link to a single file, and the model that the file must fit."""

    url: str = field(repr=False)
    model: Model


@dataclass(frozen=True)
class Part:
    """One component or adapter that a job needs."""

    name: str
    role: str  # a `ComponentRole`, "adapter" or "image_encoder"
    origins: tuple[Origin, ...]  # a later one counts only if the earlier ones do not have the part
    file: str | None = None  # an adapter is one file, and a transformer may be; any other component is a folder
    link: Link | None = None  # the origins then hold only what it last led to

    def complete_path_in(self, folder: Path) -> Path | None:
        """Return the part's path, if this folder holds all of it."""
        if self.file is None:
            if diffusers_folder.is_whole(self.role, folder):
                return folder
            return None
        files = cache_dirs.children_named(folder, self.file)
        return next(filter(diffusers_folder.is_whole_safetensors, files), None)

    def local(self, origin: Origin) -> Path | None:
        """Find this origin's copy on this machine."""
        for folder in origin.folders:
            path = self.complete_path_in(folder)
            if path:
                return path
        return None

    def find(self) -> Path | None:
        """Find the part without the network. Returns None if it is missing, or only the Hub can say whose it is."""
        for origin in self.origins:
            path = self.local(origin)
            if path or origin.may_download:
                return path
        return None

    def files_in(self, names: Iterable[str]) -> list[str]:
        """Select the part's files among those of a repo's folder."""
        if self.file is None:
            return diffusers_folder.needed_files(self.role, names)
        return [name for name in names if name.lower() == self.file.lower()][:1]

    def unit(self, source: Source) -> str:
        """Return the part's path inside the source's repo."""
        return _unit(source, self.file)


def parts_of(settings: Settings, model: Model, base: ModelConfig, extra: Iterable[str] = ()) -> list[Part]:
    """List a job's components and its training adapter. `extra` names further folders of the model's repo."""
    bundle = cache_dirs.snapshots(settings, settings.cache_repo)
    parts = [_component(settings, model, base, name, bundle) for name in (*model.components, *extra)]
    if base.assistant_lora_path:
        parts.append(_adapter(settings, ADAPTER, bundle, base.assistant_lora_path))
    return parts


def distilled_part(settings: Settings, model: Model, base: ModelConfig) -> Part:
    """Describe the distilled transformer of a job that has one. Its other components are the trained model's."""
    source = distilled_source(model, base)
    assert model.distilled and source
    if is_single_file(source):
        return _single_file(settings, model, DISTILLED, source)
    if DISTILLED in base.model_paths:
        origin = Origin((absolute_path(source),))
    elif source.lower() == model.distilled.repo.lower():
        bundle = cache_dirs.snapshots(settings, settings.cache_repo)
        in_bundle = cache_dirs.paths_below(bundle, f"{model.distilled.subfolder}/transformer")
        origin = _origin(settings, [Source(model.distilled.repo, "transformer")], in_bundle)
    else:
        origin = _callers_origin(settings, "distilled_name_or_path", source, "transformer", "transformer")
    return Part(DISTILLED, "transformer", (origin,))


def recovery_part(settings: Settings, source: str) -> Part:
    """Describe a recovery adapter. A bare file name that is not on this machine is one of the stock adapters."""
    if "/" not in source and not os.path.lexists(absolute_path(source)):
        source = f"{RECOVERY_REPO}/{source}"
    return _adapter(settings, RECOVERY, cache_dirs.snapshots(settings, settings.cache_repo), source)


def captioner_part(settings: Settings, source: str) -> Part:
    """Describe a caption model."""
    return _whole_model(settings, CAPTIONER, "captioner", source)


def score_model_part(settings: Settings, source: str) -> Part:
    """Describe the image encoder that scores previews."""
    return _whole_model(settings, SCORE_MODEL, "image_encoder", source)


def _whole_model(settings: Settings, name: str, role: str, source: str) -> Part:
    """Describe a whole transformers model, in a folder or at the root of a Hub repo."""
    if _REPO.fullmatch(source) and not os.path.lexists(source):
        in_bundle = cache_dirs.paths_below(cache_dirs.snapshots(settings, settings.cache_repo), source.split("/")[1])
        return Part(name, role, (_origin(settings, [Source(source, "")], in_bundle),))
    return Part(name, role, (Origin((absolute_path(source),)),))


def is_repo(value: str) -> bool:
    """Tell whether weights are named by a Hub repo, and not by a path on this machine."""
    return bool(_REPO.fullmatch(value)) and not (os.path.lexists(absolute_path(value)) or is_single_file(value))


def find_all(parts: Iterable[Part]) -> dict[str, Path | None]:
    """Find the parts that are on this machine. Raises for a missing one that no download could supply."""
    paths = {}
    for part in parts:
        paths[part.name] = part.find()
        if paths[part.name] is None and not (part.link or any(origin.sources for origin in part.origins)):
            expected = part.origins[0].folders[0] / (part.file or "")
            needs = "be a complete safetensors file" if part.file else "hold its config and every safetensors shard"
            raise JobError("weights", f"The {part.name} is missing or incomplete. {expected} must {needs}.")
    return paths


def found_files(settings: Settings, model: Model, base: ModelConfig) -> dict[str, ModelFile]:
    """Describe those of a job's single files that are on this machine and fit its model, by their source."""
    sources = [*transformer_sources(model, base).values(), distilled_source(model, base)]
    files = {}
    for source in filter(is_single_file, filter(None, sources)):
        path = _single_file(settings, model, "transformer", source).find()
        if path:
            with contextlib.suppress(JobError):
                files[source] = read_local_file(model, path)
    return files


def _component(settings: Settings, model: Model, base: ModelConfig, name: str, bundle: list[Path]) -> Part:
    role = model.spec.roles.get(name, name)  # an extra component is named after its role
    is_transformer = role == "transformer"
    source = transformer_sources(model, base)[name] if is_transformer else base.name_or_path
    if is_transformer and is_single_file(source):
        return _single_file(settings, model, name, source)
    if name in base.model_paths:
        return Part(name, role, (Origin((absolute_path(base.model_paths[name]),)),))
    chosen = {
        "extras_name_or_path": None if is_transformer else base.extras_name_or_path,
        "model_path": None if is_single_file(source) else source,
    }
    origins = [
        _callers_origin(settings, key, value, name, role)
        for key, value in chosen.items()
        if value and stock_model(value) != model
    ]
    # Encoders may be the stock ones, but a caller's transformer is never swapped for another.
    if not (is_transformer and origins):
        # Other weights are fingerprinted by their content, so a job on them could not resume with another copy.
        sources = model.sources(name, prefer_bf16=has_stock_weights(model, base))
        origins.append(_origin(settings, sources, cache_dirs.paths_below(bundle, f"{model.subfolder}/{name}")))
    return Part(name, role, tuple(origins))


def _single_file(settings: Settings, model: Model, name: str, source: str) -> Part:
    """Describe a transformer that is one file, at a path, on the Hub or behind a link."""
    path = local_file(source)
    if path:
        return Part(name, "transformer", (Origin((path.parent,)),), path.name)
    hub_file = hub_file_of(source)
    if hub_file:
        folder, _, file = hub_file.path.rpartition("/")
        origin = _origin(settings, [Source(hub_file.repo, folder, hub_file.revision)], [], file)
        return Part(name, "transformer", (origin,), file)
    origin = Origin(link_cache.last_folders(settings, source))
    return Part(name, "transformer", (origin,), link_cache.FILE_NAME, Link(source, model))


def _unit(source: Source, file: str | None) -> str:
    unit = Path(source.folder, file).as_posix() if file else source.folder
    return unit if source.revision == MAIN else f"@{source.revision}/{unit}"


def _origin(settings: Settings, sources: list[Source], in_bundle: list[Path], file: str | None = None) -> Origin:
    """Look in the bundle repo first, then in each source's Hub cache and in lorapod's own downloads of it."""
    folders = list(in_bundle)
    for source in sources:
        if source.revision == MAIN:
            folders += cache_dirs.paths_below(cache_dirs.snapshots(settings, source.repo), source.folder)
        folders += [
            cache_dirs.download_folder(root, source.repo, _unit(source, file))
            for root in cache_dirs.download_roots(settings)
        ]
    return Origin(tuple(folders), tuple(sources))


def _callers_origin(settings: Settings, key: str, value: str, component: str, role: str) -> Origin:
    """Describe a component of the folder or repo that the caller gave as `key`."""
    folder = absolute_path(value)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return Origin(tuple(cache_dirs.paths_below([folder], component)) or (folder / component,))
    if _REPO.fullmatch(value) and not os.path.lexists(folder):
        roots = [] if role == "transformer" else cache_dirs.download_roots(settings)
        markers = tuple(cache_dirs.download_folder(root, value, f".lacks-{component}") for root in roots)
        return replace(_origin(settings, [Source(value, component)], []), absence_markers=markers)
    raise JobError(
        "weights",
        f"{key} {urls.label(value)} is neither a folder on this machine nor a Hub repo. Give a folder in diffusers' "
        "layout, or owner/repo.",
    )


def _adapter(settings: Settings, part: str, bundle: list[Path], value: str) -> Part:
    """Describe an adapter. `value` is a file, a folder, `owner/repo` or `owner/repo/file`."""
    path = absolute_path(value)
    names = value.split("/")
    repo = "/".join(names[:2])
    if os.path.lexists(path) or not _REPO.fullmatch(repo) or ".." in names:
        file = path / _ADAPTER_FILE if os.path.isdir(path) else path  # noqa: PTH112
        return Part(part, "adapter", (Origin((file.parent,)),), file.name)
    *folders, name = names[2:] or [_ADAPTER_FILE]
    source = Source(repo, "/".join(folders))
    in_bundle = cache_dirs.paths_below(bundle, f"{names[1]}/{source.folder}")  # under the name of its repo
    return Part(part, "adapter", (_origin(settings, [source], in_bundle, name),), name)
