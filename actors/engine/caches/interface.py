"""The interface of a KV cache, as the decoder and the scheduler use it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Takes a layer's number, query, key, value and scale, and returns the query's shape: [tokens, heads, size]."""
Store = Callable[[int, Tensor, Tensor], None]
"""Takes a layer's number, keys and values, and writes them to the cache."""
Forward = Callable[[Tensor, Tensor, Attend], Tensor]
"""Takes tokens and their positions, and returns hidden states."""


class Extent(NamedTuple):
    """The current and the greatest length of a sequence. A running one has all but its last token in the cache."""

    length: int
    max_length: int


class SlotCache(Protocol):
    """A cache that attends by itself, in place of the model's attention."""

    max_tokens: int
    """The capacity. It is exceeded only for a single sequence that needs more."""

    def admits(self, extents: Sequence[Extent]) -> int:
        """How many of these sequences, counted from the first, could run together."""

    def reserve(self, extents: Sequence[Extent], num_running: int) -> bool:
        """Makes room for the next step of these rows, and keeps the contents of the first `num_running`.

        Returns False if they have outgrown the cache, which never happens to rows that it has just admitted.
        """

    def move(self, source: int, target: int, length: int) -> None:
        """Moves a sequence from one row to another."""

    def read(self, row: int, length: int) -> Tensor:
        """Returns the keys and values of a row's first tokens, [layers, 2, tokens, heads, size]. It may be a view."""

    def storing(self, rows: Sequence[slice], lengths: Sequence[int]) -> Store:
        """Returns the Store for concatenated prompts of these lengths, which writes each prompt to all of its rows."""

    def decode(
        self, forward: Forward, tokens: Sequence[int], contexts: Sequence[int], positions: Sequence[int]
    ) -> tuple[Tensor, Tensor | slice]:
        """Feeds row i `tokens[contexts[i]]`. Returns hidden states, and the index that gives each row its own."""

    def release(self) -> None:
        """Frees the cache's memory, which is allocated again when it is next needed."""
