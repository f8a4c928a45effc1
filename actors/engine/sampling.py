"""Picks the next tokens. Each row's choice depends only on its own logits and its own random number."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.compute.device import Compute
from actors.engine.protocol import SamplingParams

LAST_DRAW = 1 - 2**-23
"""The largest draw. It is below 1 in float32, or the search could pass the last token with any probability."""


class Kept(NamedTuple):
    """The tokens that top-k and top-p left to choose from, and the log of their total probability."""

    tokens: np.ndarray
    log_mass: float


def sample(
    logits: Tensor,
    params: Sequence[SamplingParams],
    draws: Sequence[float],
    compute: Compute,
    masked: Sequence[int] = (),
) -> tuple[list[int], list[float], list[Kept]]:
    """Returns a token and its log-prob for each row, and what was kept in the rows `masked`. `draws` are in [0, 1).

    As in SGLang, log-probs are taken after temperature, and before top-k and top-p. Without `masked`, it syncs with
    the device only once.
    """
    size = logits.shape[1]
    rows = [(each.temperature, each.top_p, each.top_k if each.top_k > 0 else size) for each in params]
    settings = np.column_stack([rows, np.minimum(draws, LAST_DRAW)]).astype(np.float32)
    temperatures, top_p, top_k, thresholds = compute.upload(settings).split(1, dim=1)
    logits = logits.float()
    if any(row.temperature not in (0, 1) for row in params):
        logits = logits / temperatures.where(temperatures > 0, 1)

    greedy, kept = [row.temperature == 0 for row in params], []
    if all(greedy):
        tokens = logits.argmax(dim=1, keepdim=True)
    else:
        probabilities = logits.softmax(dim=1)
        if any(row.top_k > 0 or row.top_p < 1 for row in params):
            _keep_top(probabilities, top_p, top_k)
        kept = _kept(probabilities[compute.upload(np.array(masked))]) if masked else []
        cumulative = probabilities.cumsum_(dim=1)
        tokens = torch.searchsorted(cumulative, thresholds * cumulative[:, -1:], right=True).clamp(max=size - 1)
        if any(greedy):
            tokens = tokens.where(temperatures > 0, logits.argmax(dim=1, keepdim=True))
    logprobs = logits.log_softmax(dim=1).gather(1, tokens)
    chosen, scores = torch.cat([tokens.double(), logprobs.double()], dim=1).T.tolist()
    return list(map(int, chosen)), scores, kept


def _kept(probabilities: Tensor) -> list[Kept]:
    rows, tokens = probabilities.nonzero().cpu().numpy().T
    by_row = np.split(tokens.astype(np.int32), np.flatnonzero(np.diff(rows)) + 1)
    return list(map(Kept, by_row, probabilities.sum(dim=1).log().tolist()))


def _keep_top(probabilities: Tensor, top_p: Tensor, top_k: Tensor) -> None:
    ranked, order = probabilities.sort(descending=True)
    ranks = torch.arange(ranked.shape[1], device=ranked.device)
    dropped = ((ranked.cumsum(dim=1) - ranked > top_p) & (top_p < 1)) | (ranks >= top_k)
    probabilities.scatter_(1, order, ranked.masked_fill_(dropped, 0))
