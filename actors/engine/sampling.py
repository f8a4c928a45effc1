"""Picks the next tokens. Each row's choice depends only on its own logits and its own random number."""

from collections.abc import Sequence

import torch
from torch import Tensor

from actors.engine.protocol import SamplingParams


def sample(logits: Tensor, params: Sequence[SamplingParams], draws: Sequence[float]) -> tuple[list[int], list[float]]:
    """`draws` are uniform in [0, 1). As in SGLang, log-probs are after temperature, and before top-k and top-p."""
    logits = logits.float()
    if any(row.temperature not in (0, 1) for row in params):
        logits = logits / logits.new_tensor([row.temperature or 1 for row in params])[:, None]
    logprobs = logits.log_softmax(dim=-1)

    greedy = [row.temperature == 0 for row in params]
    if all(greedy):
        tokens = logits.argmax(dim=-1)
    else:
        probabilities = logits.softmax(dim=-1)
        for index, row in enumerate(params):
            if row.top_k > 0 or row.top_p < 1:
                _keep_top(probabilities[index], row)
        cumulative = probabilities.cumsum_(dim=-1)
        # Kept under 1 in float32, or the search would pass the last token that has any probability.
        thresholds = cumulative.new_tensor(draws).clamp(max=1 - 2**-23)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
        if any(greedy):
            tokens = torch.where(tokens.new_tensor(greedy, dtype=torch.bool), logits.argmax(dim=-1), tokens)
    return tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist()


def _keep_top(probabilities: Tensor, params: SamplingParams) -> None:
    ranked, order = probabilities.sort(descending=True)
    dropped = ranked.cumsum(dim=0) - ranked > params.top_p
    if params.top_k > 0:
        dropped[params.top_k :] = True
    probabilities[order[dropped]] = 0
