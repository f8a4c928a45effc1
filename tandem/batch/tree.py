"""Reads the trees of shared prefixes in a micro-batch, for layers that can't take a mask. Its positions show them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tandem.batch.shard import Indices


def paths(positions: Indices) -> list[Indices]:
    """Returns where the tokens of each sequence lie. Tokens are in depth-first order."""
    found, path = [], np.zeros(0, np.int64)
    for start, end in pairwise([*np.flatnonzero(np.diff(positions, prepend=-2) != 1), len(positions)]):
        found.append(path := np.concatenate([path[: positions[start]], np.arange(start, end)]))
    return found


def with_history(positions: Indices, size: int) -> tuple[Indices, Indices]:
    """Lays the tokens out so that each follows the `size` tokens before it in its sequence, as a convolution needs.

    Returns the tokens, with -1 for those before a sequence's start, and where each token's history begins among them.
    """
    laid_out, starts, start, offset = [], [], 0, 0
    for path in paths(positions):
        num_new = path[-1] + 1 - start
        laid_out.append(np.concatenate([np.full(size, -1), path])[-num_new - size :])
        starts.append(offset + np.arange(num_new))
        start, offset = start + num_new, offset + num_new + size
    return np.concatenate(laid_out), np.concatenate(starts)


@dataclass(frozen=True)
class Segments:
    """Runs of tokens in which no sequence branches off, and that a recurrent layer can compute together."""

    tokens: Indices  # [segments, longest], padded with -1
    starts: list[int]
    """Each one's first token, which names it."""
    parents: list[int]
    """The segment whose last state each one begins with. It is empty for those that begin a sequence."""
    have_children: bool


def segments(positions: Indices, longest: int) -> list[Segments]:
    """Returns all segments, each after its parent. Those that are together have lengths within a factor of 2."""
    parent = np.full(len(positions), -1)
    for path in paths(positions):
        parent[path[1:]] = path[:-1]
    branches = np.flatnonzero(parent != np.arange(len(parent)) - 1)
    starts = np.unique(np.concatenate([np.flatnonzero(positions % longest == 0), branches, parent[branches] + 1]))
    ends = dict(pairwise([*starts.tolist(), len(positions)]))
    parents = {
        start: int(starts[starts.searchsorted(parent[start], "right") - 1]) for start in ends if positions[start]
    }
    depths, alike, continued = dict[int, int](), defaultdict(list), set(parents.values())
    for start, end in ends.items():
        depths[start] = depths[parents[start]] + 1 if start in parents else 0
        alike[depths[start], max(15, end - start - 1).bit_length()].append(start)
    found = []
    for _, own in sorted(alike.items()):
        tokens = np.array(own)[:, None] + np.arange(max(ends[start] - start for start in own))
        tokens[tokens >= np.array([ends[start] for start in own])[:, None]] = -1
        found.append(Segments(tokens, own, [parents[x] for x in own if x in parents], not continued.isdisjoint(own)))
    return found
