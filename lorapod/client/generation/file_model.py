"""The model that a LoRA file is for, as far as its header shows."""

from lorapod.core.errors import JobError
from lorapod.formats.lora_check import check_lora
from lorapod.formats.safetensors_header import Header
from lorapod.models import MODELS, Model


def possible_models(header: Header) -> list[Model]:
    """Return the models that the file may be for. Relatives have equal shapes, so only metadata tells them apart."""
    metadata = header.metadata
    models = list(MODELS.values())
    named = [model for model in models if metadata.get("ss_sd_model_name") == model.makers_repo]
    of_architecture = [
        model for model in models if metadata.get("modelspec.architecture") == f"{model.spec_architecture}/lora"
    ]
    if "lorapod_format" in metadata and (named or of_architecture):
        return named or of_architecture
    # Other trainers write one architecture's name for all of its relatives.
    fitting = [model for model in models if _has_layers_of(model, header)]
    return [model for model in fitting if model in named] or fitting


def _has_layers_of(model: Model, header: Header) -> bool:
    for expert in model.experts:
        try:
            check_lora("", header, model, expert, model.stock_config)
        except JobError:
            continue
        return True
    return False
