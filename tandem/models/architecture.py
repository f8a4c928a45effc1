"""A model's architecture: everything that decides which function its weights compute."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tandem.models.layers.attention import Attention
from tandem.models.layers.kind import Dimensions, Kind
from tandem.models.layers.mlp import Experts


class Layer(NamedTuple):
    attention: Attention
    mlp: Kind


@dataclass(frozen=True)
class Architecture(Dimensions):
    family: str
    """The config's `model_type`."""
    layers: tuple[Layer, ...] = field(hash=False)  # The planner's caches hash the model thousands of times.
    vocab_size: int
    context_length: int
    norm_epsilon: float
    tied_embeddings: bool
    num_draft_layers: int = 0
    """Multi-token prediction layers, stored after the last layer. They are copied into exports, and not trained."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def kinds(self) -> list[Kind]:
        """The distinct kinds of attention and MLP among the layers."""
        return list(dict.fromkeys(kind for layer in self.layers for kind in layer))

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

    @cached_property
    def yarn_factors(self) -> tuple[float, float]:
        """See `Attention.yarn_factors`. The layers must agree, since they share one rotation and one kernel."""
        [factors] = {layer.attention.yarn_factors(self.rope) for layer in self.layers}
        return factors

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5 * self.yarn_factors[1] ** 2
