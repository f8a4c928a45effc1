"""A model's architecture: everything that decides which function its weights compute."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tandem.models.layers.attention import Attention
from tandem.models.layers.gated_delta import GatedDeltaNet
from tandem.models.layers.kind import Dimensions, Kind
from tandem.models.layers.mlp import Experts
from tandem.models.rule import Rule


class Layer(NamedTuple):
    attention: Attention
    mlp: Kind


@dataclass(frozen=True, eq=False)
class Modules:
    """The part of a model that the trainer takes from transformers: a family's vision tower, or a whole model."""

    config: Mapping[str, Any]
    """The config from which transformers builds them."""
    rules: tuple[Rule, ...]
    """Their tensors, each under the name of its parameter."""
    other_names: Mapping[str, list[str]] = field(default_factory=dict)
    """Further names under which a tensor may be stored."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Modules) and [each.parts for each in self.rules] == [r.parts for r in other.rules]

    def __hash__(self) -> int:
        return len(self.rules)


@dataclass(frozen=True, kw_only=True)
class Architecture(Dimensions):
    family: str
    """The config's `model_type`."""
    class_name: str
    """The model's class in transformers."""
    layers: tuple[Layer, ...] = field(hash=False)  # The planner's caches hash the model thousands of times.
    vocab_size: int
    context_length: int
    norm_epsilon: float
    tied_embeddings: bool
    embedding_scale: float = 1.0
    prefix: str = "model."
    """What the names of the language model's tensors begin with, in its files."""
    head_name: str = "lm_head.weight"
    copied: tuple[str, ...] = ()
    """Tensors whose names begin so are only copied into exports, such as layers for speculative decoding."""
    modules: Modules | None = None
    generic_because: str | None = None
    """Why transformers' own module computes the whole model, if it does. It ends a sentence."""
    image_token: int | None = None
    """The token that stands for a piece of an image, if Tandem can train the model on images."""
    image_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Settings of transformers' image processor that differ from those in the model's files."""
    mrope_sections: tuple[int, ...] = ()
    """How many of RoPE's frequencies follow an image's time, rows and columns. They take turns."""
    has_known_names: bool = True
    """Whether `tandem.models.served` knows how SGLang names and arranges its tensors."""

    @property
    def is_generic(self) -> bool:
        return self.generic_because is not None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def embedding_name(self) -> str:
        return f"{self.prefix}embed_tokens.weight"

    @cached_property
    def kinds(self) -> list[Kind]:
        """The distinct kinds of attention and MLP among the layers."""
        return list(dict.fromkeys(kind for layer in self.layers for kind in layer))

    @property
    def softmax_kinds(self) -> list[Attention]:
        return [kind for kind in self.kinds if isinstance(kind, Attention) and not isinstance(kind, GatedDeltaNet)]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(kind, GatedDeltaNet) for kind in self.kinds)

    @property
    def shares_prefix(self) -> bool:
        """Whether every layer can compute a prefix once for all the responses that continue it."""
        return all(kind.shares_prefix for kind in self.kinds)

    @cached_property
    def experts(self) -> Experts | None:
        """The experts that expert parallelism divides. They are the same in all layers that have any."""
        [experts] = [kind for kind in self.kinds if isinstance(kind, Experts)] or (None,)
        return experts

    @property
    def moe_layer_freq(self) -> list[int]:
        """Megatron's list, with 1 for each layer that has experts and 0 for the others."""
        return [int(isinstance(layer.mlp, Experts)) for layer in self.layers]
