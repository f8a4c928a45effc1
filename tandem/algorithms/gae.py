"""PPO's advantages and its critic's loss."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tandem.algorithms.advantages import EPSILON, Floats
from tandem.algorithms.presets import Algorithm

if TYPE_CHECKING:
    from torch import Tensor


def generalized_advantages(
    rewards: NDArray[np.float64], bounds: NDArray[np.int64], values: Floats, costs: Floats, algorithm: Algorithm
) -> NDArray[np.float64]:
    """Returns GAE for the trained tokens of sequences that begin at `bounds`, so a tool's tokens take no time step.

    A sequence's reward comes at its last token, and `costs` are subtracted at each token.
    """
    decay, lasts = algorithm.gamma * algorithm.lam, (bounds[1:] - 1)[filled := np.diff(bounds) > 0]
    following = algorithm.gamma * np.append(values[1:], 0).astype(np.float64)[: len(values)]
    following[lasts] = rewards[filled]
    errors = (following - costs - values).tolist()
    backwards = (
        accumulate(errors[start:end][::-1], lambda later, now: now + decay * later) for start, end in pairwise(bounds)
    )
    return np.array([each for sequence in backwards for each in list(sequence)[::-1]], np.float64)


def standardized(
    values: NDArray[np.float64],
    counted: NDArray[np.bool_],
    sum_over_replicas: Callable[[NDArray[np.float64]], NDArray[np.float64]],
) -> NDArray[np.float64]:
    """Gives the counted values of all replicas a mean of 0 and a standard deviation of 1."""
    size, total = sum_over_replicas(np.array([counted.sum(), values[counted].sum()]))
    centred = values - total / max(1, size)
    [squares] = sum_over_replicas(np.array([(centred[counted] ** 2).sum()]))
    return centred / (np.sqrt(squares / max(1, size)) + EPSILON)


def value_losses(values: "Tensor", old_values: "Tensor", returns: "Tensor", clip: float) -> "Tensor":
    """Half the squared error. A value that has moved by `clip` towards its return in this step has no gradient."""
    bounded = values.clamp(old_values - clip, old_values + clip)
    return (values - returns).square().maximum((bounded - returns).square()) / 2
