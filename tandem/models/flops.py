"""Counts the FLOPs of a model's matrix products, for MFU. A multiply and an add count as two."""

from functools import cache

from tandem.models.architecture import Architecture
from tandem.models.table import rules

PEAKS = {"A100": 312e12, "L4": 121e12, "L40S": 362e12, "H100": 989e12, "H200": 989e12}
PEAKS |= {"B200": 2250e12, "GB200": 2500e12, "GB300": 2500e12}
"""Peak FLOPs a second in dense bfloat16, as NVIDIA rates them. H100 and H200 are the SXM models."""


def forward_flops(model: Architecture, tokens: int, pairs: int, predictions: int) -> int:
    """The cost of a forward pass over `pairs` query-key pairs and `predictions` rows of logits. Backward is double."""
    per_token, per_pair = _layer_flops(model)
    return tokens * per_token + pairs * per_pair + 2 * predictions * model.vocab_size * model.hidden_size


def causal_pairs(num_queries: int, num_keys: int) -> int:
    """Counts the query-key pairs under a causal mask, where the queries are the last tokens among the keys."""
    return num_queries * num_keys - num_queries * (num_queries - 1) // 2


@cache
def _layer_flops(model: Architecture) -> tuple[int, int]:
    """The cost of all layers for one token, and for one query attending to one key."""
    chosen = model.experts.per_token if model.experts else 0
    matrices = (rule for rule in rules(model) if rule.layer is not None and len(rule.shape) == 2)
    active = sum(rule.size for rule in matrices if rule.expert is None or rule.expert < chosen)
    return 2 * active, sum(layer.attention.flops_per_pair(model) for layer in model.layers)
