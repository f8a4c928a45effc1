"""Counts the FLOPs of a model's matrix products, for MFU. A multiply and an add count as two."""

from collections import Counter
from functools import cache

from tandem.models.architecture import Architecture

PEAKS = {"A100": 312e12, "L4": 121e12, "L40S": 362e12, "H100": 989e12, "H200": 989e12}
PEAKS |= {"B200": 2250e12, "GB200": 2500e12, "GB300": 2500e12}
"""Peak FLOPs a second in dense bfloat16, as NVIDIA rates them. H100 and H200 are the SXM models."""


def forward_flops(model: Architecture, tokens: int, pairs: int, predictions: int) -> int:
    """The cost of a forward pass over `pairs` query-key pairs and `predictions` rows of logits. Backward is double."""
    per_token, per_pair = _layer_flops(model)
    attention = sum(each * (min(pairs, tokens * window) if window else pairs) for window, each in per_pair.items())
    return tokens * per_token + attention + 2 * predictions * model.vocab_size * model.hidden_size


def causal_pairs(num_queries: int, num_keys: int) -> int:
    """Counts the query-key pairs under a causal mask, where the queries are the last tokens among the keys."""
    return num_queries * num_keys - num_queries * (num_queries - 1) // 2


@cache
def _layer_flops(model: Architecture) -> tuple[int, Counter[int | None]]:
    """The cost of all layers for one token, and for one query attending to one key, by the layers' window."""
    per_token, per_pair = {kind: kind.flops_per_token(model) for kind in model.kinds}, Counter[int | None]()
    for layer in model.layers:
        per_pair[layer.attention.window] += layer.attention.flops_per_pair(model)
    return sum(per_token[kind] for layer in model.layers for kind in layer), per_pair
