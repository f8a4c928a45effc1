"""A family's table, spelt out for one model: each of Megatron's tensors, with the Hugging Face tensors in it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from tandem.models.architecture import Architecture
from tandem.models.families import FAMILIES
from tandem.models.families.family import AFTER_LAYERS, BEFORE_LAYERS, Entry, Split, dimensions

Shape = tuple[int, ...]

VOCABULARY_MULTIPLE = 128
EXPERT_BIAS = "e_score_correction_bias"

SPELLINGS = [
    ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
    ("self_attention.linear_q_up_proj.layer_norm_weight", "self_attention.q_layernorm.weight"),
    ("self_attention.linear_kv_up_proj.layer_norm_weight", "self_attention.kv_layernorm.weight"),
]
"""TransformerEngine fuses a norm into the product after it, and so has another name for its weight."""


@dataclass(frozen=True, eq=False)
class Rule:
    """A whole tensor of Megatron's is `num_blocks` blocks of rows, each with its share of every part, in order."""

    name: str
    """Within its layer, if it has one."""
    layer: int | None
    expert: int | None
    parts: dict[str, Shape]
    split: Split | None
    num_blocks: int

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spellings(self) -> list[str]:
        return [self.name, *(other for pair in SPELLINGS if self.name in pair for other in pair if other != self.name)]


@cache
def rules(model: Architecture) -> list[Rule]:
    """In the order in which weights are sent and written."""
    family, sizes = FAMILIES[model.family], dimensions(model)

    def spell(entries: Iterable[Entry], layer: int | None) -> Iterator[Rule]:
        prefix = "" if layer is None else f"model.layers.{layer}."
        for entry in entries:
            shapes = {name: tuple(sizes[word] for word in words.split()) for name, words in entry.parts.items()}
            num_blocks = model.num_kv_heads if entry.split == "heads" else 1
            for expert in range(sizes["experts"]) if entry.per_expert else [None]:
                if parts := {prefix + name.format(expert): shape for name, shape in shapes.items() if all(shape)}:
                    yield Rule(entry.name, layer, expert, parts, entry.split, num_blocks)

    found = list(spell(BEFORE_LAYERS, None))
    for layer in range(model.num_layers):
        found += spell(family.attention + (family.experts if model.has_experts(layer) else family.mlp), layer)
    return [*found, *spell(AFTER_LAYERS, None)]


@cache
def rules_by_part(model: Architecture) -> dict[str, Rule]:
    return {name: rule for rule in rules(model) for name in rule.parts}


def tensor_shapes(model: Architecture) -> dict[str, Shape]:
    """Every tensor that this model has, by its Hugging Face name."""
    return {name: shape for rule in rules(model) for name, shape in rule.parts.items()}


def tensor_dtype(name: str, dtype: str) -> str:
    """The experts' bias is float32 in any model: its entries differ by less than bfloat16 can tell."""
    return "float32" if name.endswith(EXPERT_BIAS) else dtype


def padded_vocabulary(model: Architecture, tp: int) -> int:
    """The trainer's. Each rank's share suits a GPU's matrix units."""
    return model.vocab_size + -model.vocab_size % math.lcm(VOCABULARY_MULTIPLE, 8 * tp)


def num_parameters(model: Architecture) -> int:
    return sum(rule.size for rule in rules(model))
