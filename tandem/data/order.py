"""Which prompts come next, and their seeds. Both follow from one number: how many were drawn before."""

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
    """How many prompts the run drew before this one."""
    epoch: int
    index: int


def draw(group: int, num_prompts: int, seed: int, shuffle: bool) -> Draw:
    """Each epoch gives out every prompt once."""
    epoch, place = divmod(group, num_prompts)
    return Draw(group, epoch, int(_permutation(seed, epoch, num_prompts)[place]) if shuffle else place)


def draw_prompts(prompts: Prompts, first_group: int, seed: int, shuffle: bool) -> Iterator[tuple[Draw, Prompt]]:
    """Without end. A row that is dropped leaves a gap among the groups' numbers."""
    last_fit, patience = first_group - 1, 2 * len(prompts)
    for group in itertools.count(first_group):
        drawn = draw(group, len(prompts), seed, shuffle)
        if prompt := prompts.usable(drawn.index):
            last_fit = group
            yield drawn, prompt
        elif group - last_fit >= patience:
            raise prompts.none_fits(patience)


def sample_seed(seed: int, epoch: int, row: int, sample: int, turn: int = 0) -> int:
    """63 bits, which SGLang takes as a signed integer."""
    digest = hashlib.blake2b(repr((seed, epoch, row, sample, turn)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> NDArray[np.intp]:
    # numpy promises that a bit generator's raw stream never changes, which it doesn't for shuffle().
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
