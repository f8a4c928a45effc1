"""Reads the per-token columns in the `meta_info` of SGLang's answer to `/generate`."""

import base64
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.columns import LOGPROBS, ROUTES, SAMPLING_MASK, Columns, as_lists
from tandem.sample import Reply

WITH_SAMPLING_MASK = dict.fromkeys(
    ("return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"), True
)
KEPT, NUM_KEPT = "output_token_sampling_mask_flat_b64", "output_token_sampling_mask_row_lengths_b64"
KEPT_LOGPROBS = "output_token_sampling_logprobs_flat_b64"


def sampled_reply(meta_info: dict[str, Any], num_routed: int) -> Reply:
    """`num_routed` is the number of the prompt's tokens whose routes were asked for."""
    entries = meta_info.get("output_token_logprobs") or []
    columns = {LOGPROBS: _logprobs(entries)}
    if entries and KEPT in meta_info:
        columns[LOGPROBS] = _array(meta_info[KEPT_LOGPROBS], np.float32)
        columns[SAMPLING_MASK] = as_lists(SAMPLING_MASK, _array(meta_info[KEPT]), _array(meta_info[NUM_KEPT]))
    if entries and meta_info.get("routed_experts"):
        columns |= _routes(_array(meta_info["routed_experts"]), num_routed, len(entries))
    reason = meta_info["finish_reason"]["type"] if entries else "abort"
    return Reply(_tokens(entries), columns, reason, meta_info["weight_version"])


def scored_reply(meta_info: dict[str, Any]) -> Reply:
    """Returns the end of a prompt with its log-probs. The first token that the server lists has none."""
    entries = (meta_info.get("input_token_logprobs") or [])[1:]
    return Reply(_tokens(entries), {LOGPROBS: _logprobs(entries)}, "length", meta_info["weight_version"])


def _routes(flat: NDArray[np.int32], num_routed: int, num_sampled: int) -> Columns:
    """A reply that was aborted may not have a row for each token that was fed. It then gets no routes."""
    width, rest = divmod(len(flat), num_routed + num_sampled - 1)
    return (
        {} if rest else {ROUTES: as_lists(ROUTES, flat, width * np.append(num_routed, np.ones(num_sampled - 1, int)))}
    )


def _logprobs(entries: list[list[Any]]) -> NDArray[np.float32]:
    return np.fromiter(map(itemgetter(0), entries), np.float32, len(entries))  # JSON's null becomes NaN.


def _tokens(entries: list[list[Any]]) -> NDArray[np.int32]:
    return np.fromiter(map(itemgetter(1), entries), np.int32, len(entries))


def _array(text: str, dtype: type[np.number] = np.int32) -> np.ndarray:
    return np.frombuffer(bytearray(base64.b64decode(text)), dtype)
