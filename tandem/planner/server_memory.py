"""What a server keeps on each of its GPUs, and how many tokens' keys and values then have room there."""

from collections import Counter
from functools import cache

from tandem.models.architecture import Architecture
from tandem.models.table import rules

DEDICATED_FRACTION, COLOCATED_FRACTION = 0.8, 0.6
"""Of the memory that is free when a server starts, for its weights and KV cache. SGLang's own choice is a little above
the first. The rest is for activations, and in the second case for the trainer's weights too."""
PROCESS_BYTES = 1 << 30
"""What CUDA and NCCL take in each process."""
WORKING_SHARE = 0.1
"""Of a GPU, the least that a server's activations, graphs and incoming weights need."""


def cache_tokens(
    model: Architecture, engine: str, size: int, item: int, gpu_bytes: int, fraction: float, trainer_bytes: int
) -> int:
    """`trainer_bytes` are the weights of a colocated rank. It may start before the server, or after it."""
    beside = trainer_bytes and trainer_bytes + PROCESS_BYTES
    if beside and beside > (1 - fraction - WORKING_SHARE) * gpu_bytes:
        return 0
    room = fraction * (gpu_bytes - PROCESS_BYTES - beside) - weight_bytes(model, size, item)
    return max(0, int(room // token_bytes(model, engine, size, item)))


def weight_bytes(model: Architecture, size: int, item: int) -> int:
    numbers = _numbers(model)
    return item * (numbers["whole"] + numbers["divided"] // size + numbers["keys"] // min(size, model.num_kv_heads))


@cache
def token_bytes(model: Architecture, engine: str, size: int, item: int) -> int:
    return item * sum(layer.attention.cached_per_token(model, engine, size) for layer in model.layers)


@cache
def _numbers(model: Architecture) -> Counter[str]:
    """Several ranks hold each key-value head if there are more ranks than heads."""
    numbers = Counter[str]()
    for rule in rules(model):
        heads = model.num_heads + 2 * model.num_kv_heads
        keys = rule.size // heads * 2 * model.num_kv_heads if rule.split == "heads" else 0
        numbers["keys"] += keys
        numbers["divided" if rule.split or rule.expert is not None else "whole"] += rule.size - keys
    return numbers
