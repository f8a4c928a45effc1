"""Which prompts come next, and their seeds. Both follow from one number: how many were drawn before."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Draw:
    group: int
    """How many prompts the run drew before this one."""
    epoch: int
    index: int


def draws(first_group: int, count: int, num_prompts: int, seed: int, shuffle: bool) -> list[Draw]:
    """Each epoch gives out every prompt once."""
    result = []
    for group in range(first_group, first_group + count):
        epoch, place = divmod(group, num_prompts)
        result.append(Draw(group, epoch, int(_permutation(seed, epoch, num_prompts)[place]) if shuffle else place))
    return result


def sample_seed(seed: int, epoch: int, row: int, sample: int, turn: int = 0) -> int:
    """63 bits, which SGLang takes as a signed integer."""
    digest = hashlib.blake2b(repr((seed, epoch, row, sample, turn)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> NDArray[np.intp]:
    # numpy promises that a bit generator's raw stream never changes, which it doesn't for shuffle().
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
