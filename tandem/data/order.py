"""The order of the prompts, the sources' quotas and the samples' seeds. None of them depends on timing."""

import hashlib
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tandem.data.prompts import Prompt, Prompts
from tandem.sample import Cursors, Sample

T = TypeVar("T")


@dataclass(frozen=True)
class Draw:
    group: int
    seed: int
    """The run's seed, which is shifted for each named source."""
    epoch: int
    prompt: Prompt


class Mixture:
    """The training sources. Each has a cursor of its own, which is the number of rows drawn from it so far."""

    def __init__(
        self, prompts: Mapping[str, Prompts], weights: Mapping[str, float], size: int, seed: int, shuffle: bool
    ) -> None:
        """`size` is the number of groups in a step."""
        self.prompts, self._weights, self._size, self._seed, self._shuffle = prompts, weights, size, seed, shuffle
        self._names = list(weights)

    def quotas(self, step: int) -> dict[str, int]:
        """Returns how many groups this step takes from each source. Those with none are left out."""
        return apportion(self._weights, step * self._size) - apportion(self._weights, (step - 1) * self._size)

    def draws(self, source: str, cursors: Cursors) -> Iterator[Draw]:
        """Yields a source's prompts endlessly. A row that is dropped leaves a gap in the group numbers."""
        prompts, first, seed = self.prompts[source], cursors.get(source, 0), self._seed + zlib.crc32(source.encode())
        last_fit, max_misses = first - 1, 2 * len(prompts)
        for cursor in itertools.count(first):
            epoch, index = row_at(cursor, len(prompts), seed, self._shuffle)
            if prompt := prompts.usable(index):
                last_fit = cursor
                yield Draw(cursor * len(self._names) + self._names.index(source), seed, epoch, prompt)
            elif cursor - last_fit >= max_misses:
                raise prompts.none_fits(max_misses)

    def batch(self, step: int, cursors: Cursors) -> list[Draw]:
        """Returns a step's prompts, if dynamic sampling skips none."""
        quotas = self.quotas(step).items()
        return interleave([list(itertools.islice(self.draws(name, cursors), quota)) for name, quota in quotas])

    def source_of(self, group: int) -> str:
        return self._names[group % len(self._names)]

    def advanced(self, cursors: Cursors, drawn: Iterable[Draw | Sample]) -> Cursors:
        """Returns the cursors after a batch."""
        groups = sorted({each.group for each in drawn})
        return {**cursors} | {self.source_of(group): group // len(self._names) + 1 for group in groups}


def apportion(weights: Mapping[str, float], total: int) -> Counter[str]:
    """Divides `total` by Webster's method, which is exact where it can be, and never lowers a share as totals grow."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    start, half = max(0, total - len(exact)) / sum(exact.values()), Fraction(1, 2)
    shares = Counter({name: math.floor(weight * start + half) for name, weight in exact.items()})
    while shares.total() < total:
        shares[min(exact, key=lambda name: (shares[name] + half) / exact[name])] += 1
    return shares


def interleave(parts: Sequence[Sequence[T]]) -> list[T]:
    """Spreads each source's groups evenly over the batch, so that each of a step's updates gets the same mix."""
    placed = [((at + 0.5) / len(part), each) for part in parts for at, each in enumerate(part)]
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def row_at(cursor: int, num_rows: int, seed: int, shuffle: bool) -> tuple[int, int]:
    """Returns the epoch and the row of a draw. Each epoch draws every row once."""
    epoch, position = divmod(cursor, num_rows)
    return epoch, int(_permutation(seed, epoch, num_rows)[position]) if shuffle else position


def sample_seed(seed: int, epoch: int, row: int, sample: int, turn: int | str = 0) -> int:
    """Returns a seed of 63 bits, since SGLang takes a signed integer."""
    digest = hashlib.blake2b(repr((seed, epoch, row, sample, turn)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@lru_cache(maxsize=64)
def _permutation(seed: int, epoch: int, size: int) -> NDArray[np.uint32]:
    # numpy keeps a bit generator's raw stream the same across versions. It makes no such promise for shuffle().
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable").astype(np.uint32)
