"""What a file in `families/` says about its models. examples/extending/family.py shows how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tandem.models.architecture import Layer
from tandem.models.fields import Fields


@dataclass(frozen=True)
class Wrapper:
    """A vision model that has one of the family's models as its `text_config`."""

    model_type: str
    class_name: str
    sizes: Callable[[Fields], dict[str, Any]]
    """Reads the fields of Architecture that the wrapper changes, from its own config."""


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    class_name: str
    """The model's class in transformers, which the embedded engine runs."""
    layer: Callable[[Fields, int], Layer]
    """Reads from `config.json` which attention and MLP the layer with this number has. They bring their tensors."""
    sizes: Callable[[Fields], dict[str, Any]] = lambda config: {}
    """Reads those fields of Architecture that `config.json` doesn't give the way Llama's does."""
    required: Mapping[str, object] = field(default_factory=lambda: {"attention_bias": False})
    """Fields of `config.json` that must be absent or have these values. Otherwise transformers' module is trained."""
    script_config: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda flags: {}
    """Gives the family's own fields of `config.json` for the flags of a script in `scripts/models/`."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """The values that transformers gives to fields that `config.json` leaves out."""
    wrapper: Wrapper | None = None
