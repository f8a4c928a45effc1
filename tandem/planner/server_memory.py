"""A rollout server's memory on each GPU: its weights, and how many tokens then fit in its KV cache."""

import math
from collections import Counter
from functools import cache

from tandem.models.architecture import Architecture
from tandem.models.table import rules

DEDICATED_FRACTION, COLOCATED_FRACTION = 0.8, 0.6
"""The fraction of a GPU's free memory for a server's weights and KV cache. SGLang's default is a little above the
first. The rest is for activations and, when colocated, for the trainer's weights too."""
PROCESS_BYTES = 1 << 30
"""The memory that CUDA and NCCL take in each process."""
WORKING_FRACTION = 0.1
"""The least fraction of a GPU that a server's activations, CUDA graphs and incoming weights need."""


def cache_tokens(
    model: Architecture, engine: str, size: int, item: int, gpu_bytes: int, fraction: float, trainer_bytes: int
) -> int:
    """The size of the KV cache. `trainer_bytes` are the weights of a colocated rank, which may start first or last."""
    beside = trainer_bytes and trainer_bytes + PROCESS_BYTES
    if beside and beside > (1 - fraction - WORKING_FRACTION) * gpu_bytes:
        return 0
    room = fraction * (gpu_bytes - PROCESS_BYTES - beside) - weight_bytes(model, size, item)
    return max(0, int(room // token_bytes(model, engine, size, item)))


def weight_bytes(model: Architecture, size: int, item: int) -> int:
    numbers = _parameter_counts(model)
    return item * (numbers["whole"] + numbers["divided"] // size + numbers["keys"] // min(size, model.num_kv_heads))


@cache
def token_bytes(model: Architecture, engine: str, size: int, item: int) -> int:
    return max(1, item * sum(layer.attention.cached_per_token(model, engine, size) for layer in model.layers))


def state_tokens(model: Architecture, engine: str, size: int, item: int) -> int:
    """How many tokens' room a sequence's recurrent state takes."""
    return sum(layer.attention.state_bytes(size) for layer in model.layers) // token_bytes(model, engine, size, item)


@cache
def _parameter_counts(model: Architecture) -> Counter[str]:
    """Counts parameters by how they are split. KV heads count apart, as they are repeated if ranks outnumber them."""
    numbers = Counter[str]()
    for rule in rules(model):
        keys = sum(map(math.prod, [*rule.parts.values()][1:])) if rule.split == "heads" else 0
        numbers["keys"] += keys
        numbers["divided" if rule.split or rule.is_of_experts or rule.role == "linear" else "whole"] += rule.size - keys
    return numbers
