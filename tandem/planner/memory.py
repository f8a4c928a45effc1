"""What a trainer rank needs. Weights, gradients and optimizer are counted, and activations are estimated."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache

from tandem.models.architecture import Architecture
from tandem.models.table import padded_vocabulary, rules
from tandem.planner.parallelism import Parallelism

LOGITS_PER_CHUNK = 1 << 28
ROUTE_NUMBERS = 32
"""The indices and weights that take a token to one of its experts, counted as numbers of 2 bytes."""
ITEM_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    offloaded: int
    """On the host, and not in the total."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    def __str__(self) -> str:
        parts = ", ".join(
            f"{name} {gib(getattr(self, name))}" for name in ("weights", "gradients", "optimizer", "activations")
        )
        return f"{gib(self.total)} GiB ({parts})" + f", and {gib(self.offloaded)} on the host" * bool(self.offloaded)


def gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f}"


def prefix_group_limit(prompt: int, longest: int, total: int) -> int:
    """The tokens that a prompt and its responses may have in one micro-batch, whatever the budget.

    A sample is never divided. Beside the longest, responses of a quarter of the prompt's length have room, so that a
    long prompt is not computed again for each short response.
    """
    return prompt + min(total, longest + prompt // 4)


@lru_cache(256)
def fullest_rank(model: Architecture, parallel: Parallelism, dtype: str, tokens: int) -> Memory:
    """`tokens` are those of a rank's largest micro-batch."""
    stages = _telling_stages(model, parallel.pp, parallel.stage_layers)
    return max((rank_memory(model, parallel, dtype, tokens, stage) for stage in stages), key=lambda each: each.total)


def rank_memory(model: Architecture, parallel: Parallelism, dtype: str, tokens: int, stage: int) -> Memory:
    kinds, item, tp = _kinds(model, parallel.pp, parallel.stage_layers)[stage], ITEM_BYTES[dtype], parallel.tp
    first, last = stage == 0, stage == parallel.pp - 1
    vocabulary = padded_vocabulary(model, tp) // tp
    ends = first + (last and not (first and model.tied_embeddings))
    sizes = [(number, _layer_sizes(model)[kind]) for kind, number in kinds.items()]
    dense = (ends * vocabulary + last) * model.hidden_size
    dense += sum(number * (size["shared"] // tp + size["whole"]) for number, size in sizes)
    experts = sum(number * size["experts"] for number, size in sizes) // parallel.ep
    optimized = dense + experts
    if parallel.distributed_optimizer:
        optimized = dense // (parallel.dp * parallel.cp) + experts * parallel.ep // parallel.stage_size

    per_token = {kind: _saved_per_token(model, parallel, kind) for kind in kinds}
    saved, working = sum(kinds[kind] * each for kind, each in per_token.items()), max(per_token.values())
    if parallel.recompute:
        saved, working = kinds.total() * model.hidden_size / (tp if parallel.sequence_parallel else 1), 2 * working
    # A gradient exists once more while it is computed. The logits are gone before a layer's backward pass begins.
    in_layer = tokens * working + max(size["experts"] for _, size in sizes) // parallel.ep
    at_ends = bool(ends) * vocabulary * model.hidden_size
    at_ends += last * (3 * min(tokens * vocabulary, LOGITS_PER_CHUNK) + 4 * tokens * model.hidden_size)
    # A stage keeps a micro-batch for each stage from itself on.
    activations = item * (tokens * saved * (parallel.pp - stage) + max(in_layer, at_ends))
    masters, moments = 4 * optimized * (dtype != "float32"), 8 * optimized
    offloaded = moments * parallel.offload_optimizer
    return Memory(
        item * (dense + experts), 4 * (dense + experts), masters + moments - offloaded, int(activations), offloaded
    )


@cache
def _kinds(model: Architecture, pp: int, stage_layers: tuple[int, ...]) -> list[Counter[bool]]:
    """For each stage, how many of its layers have experts, and how many don't."""
    stages = Parallelism(pp=pp, stage_layers=stage_layers).stages(model.num_layers)
    return [Counter(map(model.has_experts, layers)) for layers in stages]


@cache
def _telling_stages(model: Architecture, pp: int, stage_layers: tuple[int, ...]) -> set[int]:
    """The last, and the first of each kind: a later one with the same layers keeps fewer micro-batches."""
    kinds = _kinds(model, pp, stage_layers)
    return {pp - 1, *map(kinds.index, kinds)}


@cache
def _layer_sizes(model: Architecture) -> dict[bool, Counter[str]]:
    """For a layer with experts and one without: how many of its numbers are shared by TP ranks, whole, or experts'."""
    examples = {model.has_experts(layer): layer for layer in range(model.num_layers)}
    sizes = {kind: Counter[str]() for kind in examples}
    for rule in rules(model):
        if rule.layer is not None and rule.layer == examples[kind := model.has_experts(rule.layer)]:
            sizes[kind]["experts" if rule.expert is not None else "shared" if rule.split else "whole"] += rule.size
    return sizes


def _saved_per_token(model: Architecture, parallel: Parallelism, has_experts: bool) -> float:
    """How many numbers a layer keeps for the backward pass, with experts that are evenly loaded."""
    queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
    outputs, values = model.num_heads * model.value_size, model.num_kv_heads * model.value_size
    by_token = 4 * model.hidden_size + (2 * (model.latent.query_rank + model.latent.kv_rank) if model.latent else 0)
    by_head = queries + outputs + parallel.cp * (keys + values) + model.qk_norm * (queries + keys) + 3 * model.ffn_size
    by_head += 6 * model.num_heads  # float32 statistics of norms and attention
    if has_experts and (experts := model.experts):
        by_token += experts.per_token * (model.hidden_size + 3 * experts.ffn_size + ROUTE_NUMBERS) + 2 * experts.number
        by_head += 3 * (experts.shared_size - model.ffn_size)
    return by_token / (parallel.tp if parallel.sequence_parallel else 1) + by_head / parallel.tp
