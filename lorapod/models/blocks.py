"""A family's architecture, looked up by the family's name."""

from collections.abc import Mapping
from typing import Any

from lorapod.models import FAMILIES
from lorapod.models.architecture import Architecture


def architecture_of(family: str, config: Mapping[str, Any]) -> Architecture:
    """Describe the transformer that has this config. Raises KeyError for an unknown family."""
    return FAMILIES[family].architecture(config)
