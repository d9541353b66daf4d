"""The refusal of a model that lorapod cannot train.

These checks read raw data, so that they can come before all others. A job for another model breaks many other rules
too, and fixing those would not help.
"""

import re
from collections.abc import Mapping
from typing import Any

from lorapod.core import urls
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.suggestions import did_you_mean
from lorapod.core.validation import format_value
from lorapod.models import MODELS, Model, stock_model
from lorapod.models.upstream import ARCH_BY_FLAG, FINE_TUNE_VARIANTS, OTHER_ARCHES, REFUSED_VARIANTS

# Only the makers' own repos count. A word in any other path proves nothing about the weights.
_ARCH_BY_REPO = {
    r"stabilityai/(stable-diffusion-xl|sdxl)": "sdxl",
    r"stabilityai/stable-diffusion-3": "sd3",
    r"stabilityai/stable-diffusion-2": "sd2",
    r"(runwayml|compvis|stable-diffusion-v1-5)/stable-diffusion-v1": "sd1",
}


def find_model(key: str) -> Model:
    """Return the model with this key, or raise if there is none."""
    if key in MODELS:
        return MODELS[key]
    given = f"{param_name('model')} {format_value(key)}"
    arch = _arch_of_repo(key) or next((arch for arch in OTHER_ARCHES if _compact(arch) == _compact(key)), None)
    if arch:
        raise _unsupported(arch, given)
    message = f"{given} is not one of {', '.join(MODELS)}. {did_you_mean(key, MODELS)}"
    raise JobError("invalid_request", message.strip())


def models_of_arch(arch: str) -> list[Model]:
    """List the models that share an `arch`. A variant in it is left aside."""
    return [model for model in MODELS.values() if model.arch == arch.partition(":")[0]]


def model_of_variant(arch: str) -> Model | None:
    """Return the model that `<arch>:<variant>` names, or None if it has no variant, or an unknown one."""
    variant = arch.partition(":")[2].lower()
    key = FINE_TUNE_VARIANTS.get(arch.lower())
    return next((model for model in models_of_arch(arch) if model.variant == variant or model.key == key), None)


def require_supported_request(request: Mapping[str, Any]) -> None:
    """Raise if a request's model key, its weights or its job-file keys ask for an unsupported model."""
    params = _as_section(request.get("params"))
    key = params.get("model") if request.get("model") is None else request["model"]
    if isinstance(key, str):
        find_model(key)
    _require_supported_repo(params.get("model_path"), param_name("params.model_path"))

    # The job-file keys belong in params.config, but the model matters more than their place.
    config = _as_section(params.get("config"))
    for prefix, block in {"params.config.": config, "params.": params, "": request}.items():
        require_supported_section(block.get("model"), f"{prefix}model", needs_arch=False)
        require_supported_job(block)


def require_supported_job(document: Any, *, needs_arch: bool = True) -> None:
    """Raise if any process of a parsed job file is for an unsupported model."""
    processes = _as_section(_as_section(document).get("config")).get("process")
    for process in processes if isinstance(processes, list) else [processes]:
        require_supported_section(_as_section(process).get("model"), "model", needs_arch=needs_arch)


def require_supported_section(value: Any, path: str, *, needs_arch: bool) -> None:
    """Raise if a `model` section is for an unsupported model. Without `needs_arch`, a preset may supply its arch."""
    section = _as_section(value)
    weights = section.get("name_or_path")
    if section.get("arch"):
        _require_supported_arch(str(section["arch"]), f"{path}.arch")
    has_arch = section.get("arch") or section.get("is_flux")
    if not has_arch:
        for flag, arch in ARCH_BY_FLAG.items():
            if str(section.get(flag)).lower() in ("true", "1"):
                raise _unsupported(arch, f"{path}.{flag}")
    _require_supported_repo(weights, f"{path}.name_or_path")
    if needs_arch and weights and not has_arch:
        raise _missing_arch(str(weights), path)


def _require_supported_arch(arch: str, field: str) -> None:
    name, _, variant = arch.partition(":")
    given = f"{field} {format_value(arch)}"
    if arch.lower() in REFUSED_VARIANTS:
        title, fix = REFUSED_VARIANTS[arch.lower()]
        raise JobError("invalid_request", f"{title} is not supported, and {given} asks for it. {fix}")
    if name in _arches():
        if variant and model_of_variant(arch) is None:
            known = " or ".join(f"{full_arch(model)} for {model.title}" for model in models_of_arch(arch))
            raise JobError("invalid_request", f"{given} names a variant that lorapod does not know. Use {known}.")
        return
    if name.lower() in OTHER_ARCHES:
        raise _unsupported(name.lower(), given)
    suggestion = f"Did you mean {full_arch(MODELS[name])}?" if name in MODELS else did_you_mean(name, _arches())
    message = f"{given} is not a supported model: {field} must be one of {', '.join(_arches())}. {suggestion}"
    raise JobError("invalid_request", message.strip())


def _require_supported_repo(weights: Any, field: str) -> None:
    arch = _arch_of_repo(weights) if isinstance(weights, str) else None
    if arch:
        raise _unsupported(arch, f"{field} {format_value(weights)}")


def _missing_arch(weights: str, path: str) -> JobError:
    stock = stock_model(weights)
    if stock:
        return JobError("invalid_request", f"{path}.arch is missing. For {stock.title}, set it to {stock.arch}.")
    return JobError(
        "invalid_request",
        "Stable Diffusion 1.5 is not a supported model, and a job file with no arch asks for it. If "
        f"{format_value(urls.label(weights))} is another model, set {path}.arch to one of {', '.join(_arches())}.",
    )


def _unsupported(arch: str, given: str) -> JobError:
    title = OTHER_ARCHES[arch]
    return JobError(
        "invalid_request",
        f"{title} is not a supported model, and {given} asks for it. The models are {', '.join(MODELS)}.",
    )


def _arch_of_repo(name: str) -> str | None:
    return next((arch for pattern, arch in _ARCH_BY_REPO.items() if re.match(pattern, name.lower())), None)


def _compact(name: str) -> str:
    return re.sub(r"[ ._-]", "", name.lower())


def full_arch(model: Model) -> str:
    """Return the `arch` that names this model, with its variant if other models share the architecture."""
    if len(models_of_arch(model.arch)) > 1:
        return f"{model.arch}:{model.variant}"
    return model.arch


def _arches() -> list[str]:
    return list(dict.fromkeys(model.arch for model in MODELS.values()))


def _as_section(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
