"""The order of the prompts and the samples' seeds. Both depend only on the run's seed and the number of draws."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tandem.data.prompts import Prompt, Prompts


@dataclass(frozen=True)
class Draw:
    group: int
    """The number of prompts that the run drew before this one."""
    epoch: int
    index: int


def draw(group: int, num_prompts: int, seed: int, shuffle: bool) -> Draw:
    """Picks the row for a group. Each epoch draws every row once."""
    epoch, position = divmod(group, num_prompts)
    return Draw(group, epoch, int(_permutation(seed, epoch, num_prompts)[position]) if shuffle else position)


def draw_prompts(prompts: Prompts, first_group: int, seed: int, shuffle: bool) -> Iterator[tuple[Draw, Prompt]]:
    """Yields prompts endlessly. A row that is dropped leaves a gap in the group numbers."""
    last_fit, max_misses = first_group - 1, 2 * len(prompts)
    for group in itertools.count(first_group):
        drawn = draw(group, len(prompts), seed, shuffle)
        if prompt := prompts.usable(drawn.index):
            last_fit = group
            yield drawn, prompt
        elif group - last_fit >= max_misses:
            raise prompts.none_fits(max_misses)


def sample_seed(seed: int, epoch: int, row: int, sample: int, turn: int = 0) -> int:
    """Returns a seed of 63 bits, since SGLang takes a signed integer."""
    digest = hashlib.blake2b(repr((seed, epoch, row, sample, turn)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> NDArray[np.intp]:
    # numpy keeps a bit generator's raw stream the same across versions. It makes no such promise for shuffle().
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
