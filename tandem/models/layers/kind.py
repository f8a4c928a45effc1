"""What a kind of attention or MLP tells the converters, the planner and the servers about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tandem.models.rope import Rope
from tandem.models.rule import Rule


@dataclass(frozen=True)
class Dimensions:
    """The sizes that all layers of a model have in common."""

    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    value_size: int
    rope_size: int
    """RoPE rotates the last so many numbers of each query and key head."""
    rope: Rope


class Kind(ABC):
    """Half of a layer: its attention or its MLP, each with the norm before it. A subclass is a frozen dataclass."""

    shares_prefix = True
    """Whether it can compute a prefix once for all the responses that continue it."""
    needs_sequence_parallel = False
    """Whether tensor parallelism works only together with sequence parallelism."""

    @abstractmethod
    def rules(self, model: Dimensions) -> Iterator[Rule]:
        """Its tensors, named within the layer, in the order in which they are sent and written."""

    @abstractmethod
    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        """The numbers kept for the backward pass: those that sequence parallelism divides, and those that TP does."""

    @abstractmethod
    def sglang_fusions(self) -> dict[str, str]:
        """Regex substitutions, applied in order, that turn a Hugging Face name into that of SGLang's fused tensor."""

    def tp_sizes(self, model: Dimensions) -> dict[str, int]:
        """The sizes besides the heads that tensor parallelism must divide, each under its name in an error."""
        return {}

    def megatron_config(self, model: Dimensions) -> dict[str, Any]:
        """The fields that it sets in Megatron's TransformerConfig."""
        return {}

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        """Megatron's flags for it, with the values that MODEL_ARGS must have. Most are named after those fields."""
        return {f"--{name.replace('_', '-')}": value for name, value in self.megatron_config(model).items()}
