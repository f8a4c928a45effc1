"""A model's shape: all that decides which function its weights compute."""

from dataclasses import dataclass
from typing import Literal

from tandem.models.rope import Rope


@dataclass(frozen=True)
class Experts:
    """The mixture of experts that takes the MLP's place in some layers."""

    layers: tuple[int, ...]
    number: int
    per_token: int
    ffn_size: int
    normalized: bool
    """The chosen experts' weights are made to add up to 1."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False
    """A stored bias takes part in choosing the experts, and not in weighing them."""
    scale: float = 1.0
    num_groups: int = 1
    groups_per_token: int = 1
    shared_size: int = 0
    """Of the MLP that every token passes too."""


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. Only the last `rope_size` numbers of a query or key are rotated."""

    query_rank: int
    """0 if queries are not compressed."""
    kv_rank: int
    rope_size: int
    value_size: int


@dataclass(frozen=True)
class Architecture:
    family: str
    """The config's `model_type`."""
    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    num_draft_layers: int = 0
    """Stored after the last layer for speculative decoding. They are carried along, and not trained."""

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.head_size

    @property
    def attention_scale(self) -> float:
        """Where whole heads are rotated, YaRN's magnitude is the same as its square in here."""
        return self.head_size**-0.5 * (self.rope.sharpening if self.latent else self.rope.magnitude) ** 2

    @property
    def shares_prefix(self) -> bool:
        """Whether every layer can compute a prefix once for all the responses that continue it."""
        return True

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers
