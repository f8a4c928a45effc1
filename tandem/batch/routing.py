"""What a micro-batch tells an MoE model's routers about each token that it feeds."""

from collections.abc import Sequence

import numpy as np

from tandem.batch.shard import Indices
from tandem.columns import ROUTES, Columns, flattened
from tandem.models.architecture import Architecture

SEQUENCE, BALANCE_WEIGHT = "sequence", "balance_weight"


def replayed_routes(sequences: Sequence[tuple[Indices, np.ndarray]], size: int, model: Architecture) -> np.ndarray:
    """Returns the servers' experts plus 1, as [fed, layers, experts a token]. Zeros leave the choice to the router.

    Each sequence comes as the places of its fed tokens, and its column of routes. A token that several share gets the
    routes of the first.
    """
    assert model.experts
    routes = np.zeros((size, model.num_layers, model.experts.per_token), np.int16)
    for path, column in reversed(sequences):
        flat, lengths = flattened({ROUTES: column}, ROUTES)
        counts = lengths // routes[0].size
        ends = np.arange(len(path) - len(column), len(path)) + 1
        places = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        routes[path[places]] = flat.reshape(-1, *routes.shape[1:]) + 1
    if model.experts.per_token > 1:  # A kernel that doesn't record its choice leaves the same number everywhere.
        routes[routes[..., 0] == routes[..., 1]] = 0
    return routes


def balance_inputs(positions: Indices, weight: float) -> Columns:
    """Returns each token's sequence, and its weight in the router's loss. No prefix may be shared."""
    sequence = np.cumsum(positions == 0) - 1
    return {SEQUENCE: sequence, BALANCE_WEIGHT: (weight / np.bincount(sequence)[sequence] ** 2.0).astype(np.float32)}
