"""What the planner assumes of a layer that transformers' own module computes. Its tensors are in `Modules`."""

from collections.abc import Iterator
from dataclasses import dataclass

from tandem.models.layers.attention import Attention
from tandem.models.layers.kind import Dimensions, Kind
from tandem.models.rule import Rule


@dataclass(frozen=True)
class GenericAttention(Attention):
    shares_prefix: bool = True

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        yield from ()

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        """transformers' RMS norm keeps two copies in float32, and its attention repeats the keys for each head."""
        return 6 * model.hidden_size, 6 * model.num_heads * model.head_size

    def sglang_fusions(self) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class GenericMlp(Kind):
    num_active: int
    """How many of the whole layer's parameters a token passes through."""

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        yield from ()

    def flops_per_token(self, model: Dimensions) -> int:
        return 2 * self.num_active

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        return 6 * model.hidden_size, 2 * self.num_active // model.hidden_size

    def sglang_fusions(self) -> dict[str, str]:
        return {}
