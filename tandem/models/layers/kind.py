"""What a kind of attention or MLP tells the converters, the planner and the servers about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tandem.models.rope import Rope
from tandem.models.rule import Rule


@dataclass(frozen=True)
class Norms:
    """Where a layer has RMS norms, each by its Hugging Face name. One that comes after precedes the residual."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    zero_centered: bool = False
    """Whether these, the last norm and those of the heads multiply by 1 + weight."""

    @property
    def saved_per_token(self) -> int:
        """How many more hidden states a layer keeps for the backward pass than one of Llama's."""
        num_after = bool(self.after_attention) + bool(self.after_mlp)
        return num_after + self.zero_centered * (2 + num_after) - 2 * (not self.before_attention)


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """What all layers of a model have in common."""

    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    value_size: int
    rope_size: int
    """RoPE rotates so many numbers of each query and key head: the first, or in latent attention the last."""
    rope: Rope
    norms: Norms = Norms()

    def norm_rules(self, megatron: str, hugging_face: str | None) -> list[Rule]:
        return [Rule(megatron, {f"{hugging_face}.weight": (self.hidden_size,)})] if hugging_face else []


class Kind(ABC):
    """Half of a layer: its attention or its MLP, each with the norm before it. A subclass is a frozen dataclass."""

    shares_prefix = True
    """Whether it can compute a prefix once for all the responses that continue it."""

    @property
    def needs_sequence_parallel(self) -> str | None:
        """What about it makes tensor parallelism work only together with sequence parallelism, if anything."""
        return None

    @abstractmethod
    def rules(self, model: Dimensions) -> Iterator[Rule]:
        """Its tensors, named within the layer, in the order in which they are sent and written."""

    @abstractmethod
    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        """The numbers kept for the backward pass: those that sequence parallelism divides, and those that TP does."""

    @abstractmethod
    def sglang_fusions(self) -> dict[str, str]:
        """Regex substitutions, applied in order, that turn a Hugging Face name into that of SGLang's fused tensor."""

    def flops_per_token(self, model: Dimensions) -> int:
        """The forward cost of its matrices."""
        return 2 * sum(rule.size for rule in self.rules(model) if len(rule.shape) == 2)

    def tp_sizes(self, model: Dimensions) -> dict[str, int]:
        """The sizes besides the heads that tensor parallelism must divide, each under its name in an error."""
        return {}

    def megatron_config(self, model: Dimensions) -> dict[str, Any]:
        """The fields that it sets in Megatron's TransformerConfig."""
        return {}

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        """Megatron's flags for it, with the values that MODEL_ARGS must have. Most are named after those fields."""
        return {f"--{name.replace('_', '-')}": value for name, value in self.megatron_config(model).items()}
