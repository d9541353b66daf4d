"""Checking a single file against the model that it is given for, from its header alone."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from lorapod.config.siblings import refusal_text, sibling_by_config
from lorapod.config.single_files import local_file
from lorapod.config.supported_models import full_arch
from lorapod.core import urls
from lorapod.core.errors import JobError
from lorapod.formats.model_file import ModelFile, model_file
from lorapod.formats.safetensors_header import Header, HeaderError, read_header
from lorapod.models import MODELS, Model

_SIZE_FACTOR = 2.5  # of the stock download: room for every component in fp32


@contextlib.contextmanager
def naming_file(source: str | Path, *errors: type[Exception]) -> Iterator[None]:
    """Turn a HeaderError, or one of `errors`, into a JobError that names the file without a link's secrets."""
    caught: tuple[type[Exception], ...] = (HeaderError, *errors)
    try:
        yield
    except caught as error:
        raise JobError("weights", f"The base model ({urls.label(str(source))}) {error}.") from None


def read_local_file(model: Model, path: Path, source: str | None = None) -> ModelFile:
    """Check a file on this machine. Errors name it as `source`, if that is given."""
    with naming_file(source or path):
        return check_header(model, read_header(path), source or str(path))


def read_remote_files(
    model: Model, sources: Mapping[str, str], *, hub_token: str | None, allow_private: bool
) -> tuple[dict[str, ModelFile], list[str]]:
    """Check the links and Hub files among `sources`. Return those that could be read, and a warning for each other."""
    remote = {name: source for name, source in sources.items() if local_file(source) is None}
    if not remote:
        return {}, []
    from lorapod.sources import folder, safetensors_header, web  # slow to import, and most jobs need none of it

    files = {}
    warnings = []
    for name, source in remote.items():
        with naming_file(source, folder.SourceError):
            try:
                fetched = safetensors_header.fetch_header(source, hub_token=hub_token, allow_private=allow_private)
                files[name] = check_header(model, fetched.header, source)
            except web.UnreachableLinkError as error:
                warnings.append(f"The base model ({urls.label(source)}) is not checked yet, as it {error}.")
    return files, warnings


def check_header(model: Model, header: Header, source: str) -> ModelFile:
    """Raise unless a file holds this model's transformer. It may have fewer blocks, or a width that no model has."""
    file = model_file(header)
    fitting = [other for other in MODELS.values() if _fits(other, file)]
    if model not in fitting:
        raise JobError("weights", _refusal(model, file, fitting, f"The base model ({urls.label(source)})"))
    limit = _SIZE_FACTOR * 1e9 * sum(model.components.values())
    if header.file_bytes > limit:
        raise HeaderError(
            f"has {header.file_bytes / 1e9:.0f} GB, but a file for {model.key} may have at most {limit / 1e9:.0f} GB. "
            "Give a file with only the diffusion model"
        )
    return file


def _fits(model: Model, file: ModelFile) -> bool:
    if model.transformer_class != file.spec.transformer_class:
        return False
    stock = model.stock_config
    config = file.config(model)
    has_other_switch = any(bool(config.get(key)) != bool(stock.get(key)) for key in file.spec.file_layout.switches)
    width = model.spec.architecture(config).width
    relatives = [other for other in MODELS.values() if other.transformer_class == model.transformer_class]
    has_other_size = width != _stock_width(model) and width in map(_stock_width, relatives)
    is_sibling = sibling_by_config(model, {"transformer/config.json": config}.get) is not None
    return config["in_channels"] == model.in_channels and not (has_other_switch or has_other_size or is_sibling)


def _stock_width(model: Model) -> int:
    return model.spec.architecture(model.stock_config).width


def _refusal(model: Model, file: ModelFile, fitting: list[Model], subject: str) -> str:
    if fitting:
        keys = " or ".join(other.key for other in fitting)
        arches = " or ".join(map(full_arch, fitting))
        return (
            f"{subject} fits {keys}, and not {model.key}. Choose that model (in a job file, arch {arches}), or give "
            f"a file for {model.title}."
        )
    for relative in MODELS.values():
        if relative.transformer_class == file.spec.transformer_class:
            sibling = sibling_by_config(relative, {"transformer/config.json": file.config(relative)}.get)
            if sibling and sibling.repos:
                return refusal_text(model, sibling, subject)
    return (
        f"{subject} is a {file.spec.transformer_class} with {file.sizes['in_channels']} input channels, in a variant "
        f"that lorapod does not support. Give a file for {model.title}."
    )
