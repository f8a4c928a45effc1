"""Per-token columns: named arrays that go with a sample from a server, through the journal and packing, to the loss.

Most hold a number for each token. A list column holds a list of integers for each, as the bytes of that list, which
take a third of the memory of small arrays and are pickled far more quickly.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, np.ndarray]

LOGPROBS = "logprobs"
"""The column that every sample has: the server's log-probs."""
TEACHER_LOGPROBS = "teacher_logprobs"
SAMPLING_MASK = "sampling_mask"
"""The tokens that top-k and top-p left to choose from. An empty list means the whole vocabulary."""
ROUTES = "routed_experts"
"""The experts of the tokens that the server fed just before it sampled this one, as [tokens, layers, experts a token].

That is one token, or for the first of a reply, the new part of its context.
"""
LISTS: dict[str, type[np.integer]] = {SAMPLING_MASK: np.int32, ROUTES: np.int16}
"""The list columns, each with the type of its integers."""


def blank(name: str, num_tokens: int, dtype: np.dtype) -> np.ndarray:
    """Returns the entries of tokens that no server sampled: zeros, or empty lists."""
    return np.full(num_tokens, b"", object) if name in LISTS else np.zeros(num_tokens, dtype)


def join_columns(parts: Sequence[Columns]) -> Columns:
    """Concatenates the columns of consecutive runs of tokens. A run that lacks a column gets blanks."""
    dtypes = {name: values.dtype for part in parts for name, values in part.items()}

    def filled(part: Columns, name: str) -> np.ndarray:
        return part[name] if name in part else blank(name, len(part[LOGPROBS]), dtypes[name])

    return {name: np.concatenate([filled(part, name) for part in parts]) for name in dtypes}


def pad_columns(columns: Columns, num_tokens: int) -> Columns:
    """Puts blanks in front, for tokens such as a tool's result."""
    return {name: np.concatenate([blank(name, num_tokens, each.dtype), each]) for name, each in columns.items()}


def as_lists(name: str, flat: NDArray[np.integer], lengths: NDArray[np.integer]) -> np.ndarray:
    """Makes a list column from its integers end to end, and the length of each list."""
    data, column = flat.astype(LISTS[name], copy=False).tobytes(), np.empty(len(lengths), object)
    ends = (np.cumsum(lengths) * np.dtype(LISTS[name]).itemsize).tolist()
    column[:] = [data[start:end] for start, end in pairwise([0, *ends])]
    return column


def flattened(columns: Mapping[str, np.ndarray], name: str) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
    """The inverse of `as_lists`."""
    flat = np.frombuffer(b"".join(column := columns[name]), LISTS[name])
    return flat, np.fromiter(map(len, column), np.int64, len(column)) // flat.itemsize
