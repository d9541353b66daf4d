"""The weights that generating needs. A distilled sibling replaces the transformer, which is then not downloaded."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from lorapod.config.distilled import distilled_source
from lorapod.config.schema import ModelConfig
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.settings import Settings
from lorapod.formats.model_file import transformer_config
from lorapod.models import MODELS, stock_model
from lorapod.preflight.generation.check import CheckedGeneration
from lorapod.weights import verify
from lorapod.weights.resolve import Part, distilled_part, find_all, parts_of
from lorapod.weights.single_file import read_local_file


class GenerationWeights(BaseModel):
    """A description of the weights, from which they can be found or downloaded."""

    model: str
    base: ModelConfig
    is_distilled: bool

    @classmethod
    def of(cls, checked: CheckedGeneration) -> Self:
        return cls(model=checked.model.key, base=checked.process.model, is_distilled=checked.distilled is not None)

    @property
    def has_stock_sizes(self) -> bool:
        """Whether the transformer is known to have the stock one's architecture."""
        model = MODELS[self.model]
        if self.is_distilled and model.distilled:
            return distilled_source(model, self.base) == model.distilled.repo
        return stock_model(self.base.name_or_path) == model and "transformer" not in self.base.model_paths

    def parts(self, settings: Settings) -> list[Part]:
        model = MODELS[self.model]
        parts = {part.name: part for part in parts_of(settings, model, self.base)}
        if self.is_distilled:
            parts["transformer"] = replace(distilled_part(settings, model, self.base), name="transformer")
        return list(parts.values())

    def find(self, settings: Settings) -> dict[str, Path]:
        """Return the components that are on this machine. Raise if the request's own are wrong or incomplete."""
        verify.check_local_configs(MODELS[self.model], self.base)
        return {name: path for name, path in find_all(self.parts(settings)).items() if path}

    def known_config(self, paths: Mapping[str, Path]) -> Mapping[str, Any] | None:
        """Return the transformer's config, or None for a fine-tune that is not among `paths` yet."""
        model = MODELS[self.model]
        if "transformer" in paths:
            return transformer_config(model, paths["transformer"])
        return model.stock_config if self.has_stock_sizes else None

    def check(self, paths: Mapping[str, Path]) -> list[str]:
        """Raise if the weights are another model's, and return warnings."""
        model = MODELS[self.model]
        if not self.is_distilled:
            return verify.check_weights(model, self.base, paths)
        transformer = paths["transformer"]
        if transformer.is_file():
            read_local_file(model, transformer)
        elif transformer_config(model, transformer).get("_class_name") not in (None, model.transformer_class):
            raise JobError("weights", f"{transformer} is no distilled {model.key}. Correct distilled_name_or_path.")
        return []


def download(weights: GenerationWeights) -> dict[str, Path]:
    """Download the parts that are missing, and return every part's path. Run this with `run_task`."""
    from lorapod.weights.download import download_missing  # only the child process pays for huggingface_hub's import

    settings = Settings.from_env()
    model = MODELS[weights.model]
    parts = weights.parts(settings)
    verify.check_hub_configs(model, weights.base, hf_token())
    verify.check_hub_files(model, parts, hf_token())
    return download_missing(settings, parts)
