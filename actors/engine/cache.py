"""What the decoder and the scheduler ask of a KV cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""A layer's number, query, key, value and scale: [tokens, heads, size] gives the query's shape."""
Store = Callable[[int, Tensor, Tensor], None]
"""A layer's number, keys and values."""
Forward = Callable[[Tensor, Tensor, Attend], Tensor]
"""Tokens and their positions give hidden states."""


class Extent(NamedTuple):
    """Of a sequence, in tokens."""

    length: int
    """So far. A running one has the keys of all but the last."""
    max_length: int


class Cache(Protocol):
    max_tokens: int
    """It takes more only for a single sequence that needs more."""

    def admits(self, extents: Sequence[Extent]) -> int:
        """How many of them, from the first on, could run together."""

    def reserve(self, extents: Sequence[Extent], num_running: int) -> bool:
        """Makes room for the next step of these rows, and keeps what the first `num_running` hold.

        False if they have outgrown the cache, which never holds of what it has just admitted.
        """

    def move(self, source: int, target: int, length: int) -> None:
        """Gives a row another number."""

    def storing(self, rows: Sequence[slice], lengths: Sequence[int]) -> Store:
        """For prompts of these lengths, end to end, each of which goes into all of its rows."""

    def decode(
        self, forward: Forward, tokens: Sequence[int], twins: Sequence[int], positions: Sequence[int]
    ) -> tuple[Tensor, Tensor | slice]:
        """Feeds each row a token. Returns hidden states, and the index that gives each row its own."""

    def release(self) -> None:
        """Frees its memory, and takes it again when it is needed."""
