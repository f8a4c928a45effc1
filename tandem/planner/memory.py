"""A trainer rank's memory. Weights, gradients and optimizer state are counted exactly, and activations estimated."""

import operator
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache

from tandem.models.adapters.lora import Lora
from tandem.models.architecture import Architecture, Layer
from tandem.models.table import layer_rules, padded_vocabulary
from tandem.planner.parallelism import Parallelism

LOGITS_PER_CHUNK = 1 << 28
ITEM_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Training:
    """What decides which weights have gradients and optimizer state."""

    lora: Lora | None = None
    has_critic: bool = False
    muon: bool = False
    vision: bool = False


FULL = Training()


@dataclass(frozen=True)
class RankMemory:
    """The bytes that a trainer rank needs."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    offloaded: int
    """Optimizer state in host memory, which the total doesn't include."""
    checkpoint: int = 0
    """The size of the rank's in-memory checkpoint."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    def __str__(self) -> str:
        names = ("weights", "gradients", "optimizer", "activations")
        parts = ", ".join(f"{name} {gib(getattr(self, name))}" for name in names)
        return f"{gib(self.total)} GiB ({parts})" + f", and {gib(self.offloaded)} on the host" * bool(self.offloaded)


def gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f}"


def prefix_group_limit(prompt: int, longest: int, total: int) -> int:
    """How many tokens a prompt and its responses may have in one micro-batch, even if that is over the token budget.

    A sample is never split. Beside the longest response there is room for others of a quarter of the prompt's length,
    so that a long prompt is not recomputed for each short response.
    """
    return prompt + min(total, longest + prompt // 4)


@lru_cache(256)
def fullest_rank(
    model: Architecture, parallel: Parallelism, dtype: str, tokens: int, training: Training = FULL
) -> RankMemory:
    """The memory of the rank that needs the most, when its largest micro-batch has this many tokens."""
    stages = _candidate_stages(model, parallel.pp, parallel.stage_layers)
    return max((rank_memory(model, parallel, dtype, tokens, each, training) for each in stages), key=lambda m: m.total)


def rank_memory(
    model: Architecture, parallel: Parallelism, dtype: str, tokens: int, stage: int, training: Training = FULL
) -> RankMemory:
    kinds, item, tp = _layers_by_stage(model, parallel.pp, parallel.stage_layers)[stage], ITEM_BYTES[dtype], parallel.tp
    first, last, lora = stage == 0, stage == parallel.pp - 1, training.lora
    vocabulary = padded_vocabulary(model, tp) // tp
    ends = 0 if model.is_generic else first + (last and not (first and model.tied_embeddings))
    of_modules = _module_sizes(model, training) if first else Counter[str]()
    held, trained, optimized, without_variance = 0, 0, 0, 0
    for is_critic in range(1 + training.has_critic):
        head, tables = (last * model.hidden_size, first) if is_critic else (0, ends)
        at_ends = 0 if model.is_generic else (tables * vocabulary + last) * model.hidden_size
        base = _stage_sizes(model, kinds, parallel, None) + Counter(dense=at_ends)
        own = (_stage_sizes(model, kinds, parallel, lora) if lora else base) + Counter(dense=head) + of_modules
        dense, experts = own["dense"], own["experts"]
        held += dense + experts + own["frozen"] + bool(lora) * (base["dense"] + base["experts"])
        trained += dense + experts
        if parallel.distributed_optimizer:
            dense, experts = dense // (parallel.dp * parallel.cp), experts * parallel.ep // parallel.stage_size
        optimized += dense + experts
        without_variance += own["matrices"] * training.muon

    per_token = [_saved_per_token(model, parallel, kind) for kind in kinds]
    saved, working = sum(map(operator.mul, kinds.values(), per_token)), max(per_token)
    if parallel.recompute:
        saved, working = kinds.total() * model.hidden_size / (tp if parallel.sequence_parallel else 1), 2 * working
    # A gradient has a second copy while it is computed. The logits are freed before the layers' backward pass.
    in_layer = tokens * working + max(_layer_sizes(model, kind, lora)["experts", True] for kind in kinds) // parallel.ep
    at_ends = bool(ends and not lora) * vocabulary * model.hidden_size
    at_ends += last * (3 * min(tokens * vocabulary, LOGITS_PER_CHUNK) + 4 * tokens * model.hidden_size)
    if model.is_generic:  # All logits exist at once, in float32 too, and so do their gradients.
        at_ends = (2 + 12 // item) * tokens * vocabulary
    # In the 1F1B schedule, a stage keeps one micro-batch for itself and one for each later stage.
    activations = item * (tokens * saved * (parallel.pp - stage) + max(in_layer, at_ends))
    masters, moments = 4 * optimized * (dtype != "float32"), 8 * optimized - 4 * without_variance
    offloaded = moments * parallel.offload_optimizer
    checkpoint = item * (optimized + (0 if lora else held - trained)) + masters + moments
    return RankMemory(item * held, 4 * trained, masters + moments - offloaded, int(activations), offloaded, checkpoint)


@cache
def _layers_by_stage(model: Architecture, pp: int, stage_layers: tuple[int, ...]) -> list[Counter[Layer]]:
    """For each stage, how many layers it has of each kind."""
    stages = Parallelism(pp=pp, stage_layers=stage_layers).stages(model.num_layers)
    return [Counter(model.layers[layers.start : layers.stop]) for layers in stages]


@cache
def _candidate_stages(model: Architecture, pp: int, stage_layers: tuple[int, ...]) -> set[int]:
    """The stages that may need the most. A later one with the same layers keeps fewer micro-batches, or is the last."""
    kinds = _layers_by_stage(model, pp, stage_layers)
    return {pp - 1, *map(kinds.index, kinds)}


def _stage_sizes(model: Architecture, kinds: Counter[Layer], parallel: Parallelism, lora: Lora | None) -> Counter[str]:
    """How many of the parameters of a stage's layers, or of their adapters, a rank has: `dense` and in `experts`."""
    sizes, shards = Counter[str](), {"split": parallel.tp, "whole": 1, "experts": parallel.ep}
    for kind, number in kinds.items():
        for (place, is_matrix), size in _layer_sizes(model, kind, lora).items():
            sizes["experts" if place == "experts" else "dense"] += number * size // shards[place]
            sizes["matrices"] += is_matrix * number * size // shards[place]
    return sizes


@cache
def _layer_sizes(model: Architecture, layer: Layer, lora: Lora | None) -> Counter[tuple[str, bool]]:
    """Counts parameters by whether TP splits them or they are in experts, and whether they are a linear layer's."""
    sizes = Counter[tuple[str, bool]]()
    for base in layer_rules(model, layer):
        for rule in lora.rules_of(base) if lora else [base]:
            sizes["experts" if rule.is_of_experts else "split" if rule.split else "whole", rule.has_matrices] += (
                rule.size
            )
    return sizes


@cache
def _module_sizes(model: Architecture, training: Training) -> Counter[str]:
    """Counts the parameters of transformers' modules and their adapters: `frozen`, or `dense` if trained."""
    sizes, lora = Counter[str](), training.lora
    for base in model.modules.rules if model.modules else ():
        is_trained = base.is_trained(vision=training.vision) and not lora
        sizes["frozen"] += base.size * (not is_trained)
        for rule in lora.rules_of(base) if lora else [base] * is_trained:
            sizes.update(dense=rule.size, matrices=rule.size * rule.has_matrices)
    return sizes


def _saved_per_token(model: Architecture, parallel: Parallelism, layer: Layer) -> float:
    """How many numbers a rank keeps of a layer for the backward pass."""
    attention, mlp = layer.attention.saved_per_token(model, parallel.cp), layer.mlp.saved_per_token(model, parallel.cp)
    by_token, by_head = map(operator.add, attention, mlp)
    by_token += model.norms.saved_per_token * model.hidden_size
    return by_token / (parallel.tp if parallel.sequence_parallel else 1) + by_head / parallel.tp
