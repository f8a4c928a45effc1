"""A model's tensor table: a Rule for each of Megatron's tensors. Conversion, export and weight sync all read it."""

import math
from functools import cache

from tandem.models.architecture import Architecture
from tandem.models.layers.mlp import EXPERT_BIAS
from tandem.models.rule import Rule, Shape

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
VOCABULARY_MULTIPLE = 128


@cache
def rules(model: Architecture) -> list[Rule]:
    """The table, in the order in which weights are sent and written."""
    vocabulary = (model.vocab_size, model.hidden_size)
    table = [Rule("embedding.word_embeddings.weight", {EMBEDDING: vocabulary}, "vocabulary")]
    of_kind = {kind: list(kind.rules(model)) for kind in model.kinds}
    for number, layer in enumerate(model.layers):
        for rule in of_kind[layer.attention] + of_kind[layer.mlp]:
            parts = {f"model.layers.{number}.{name}": shape for name, shape in rule.parts.items()}
            table.append(Rule(rule.name, parts, rule.split, rule.num_blocks, rule.expert, number))
    table.append(Rule("decoder.final_layernorm.weight", {"model.norm.weight": (model.hidden_size,)}))
    return table if model.tied_embeddings else [*table, Rule("output_layer.weight", {HEAD: vocabulary}, "vocabulary")]


@cache
def rules_by_part(model: Architecture) -> dict[str, Rule]:
    return {name: rule for rule in rules(model) for name in rule.parts}


@cache
def critic_rules(model: Architecture) -> list[Rule]:
    """A critic has a value head in place of the output layer, as transformers' token classifiers do."""
    return [*(rule for rule in rules(model) if HEAD not in rule.parts), *value_head_rules(model)]


@cache
def value_head_rules(model: Architecture) -> list[Rule]:
    shapes = {"weight": (1, model.hidden_size), "bias": (1,)}
    return [Rule(f"value_head.{name}", {f"score.{name}": shape}) for name, shape in shapes.items()]


def tensor_shapes(model: Architecture) -> dict[str, Shape]:
    """The shape of every tensor of the model, by its Hugging Face name."""
    return {name: shape for rule in rules(model) for name, shape in rule.parts.items()}


def tensor_dtype(name: str, dtype: str) -> str:
    """The router's bias is float32 in any model, since its entries differ by less than bfloat16 can resolve."""
    return "float32" if name.endswith(EXPERT_BIAS) else dtype


def padded_vocabulary(model: Architecture, tp: int) -> int:
    """The trainer's vocabulary size, padded so that each rank's slice suits a GPU's matrix units."""
    return model.vocab_size + -model.vocab_size % math.lcm(VOCABULARY_MULTIPLE, 8 * tp)


def num_parameters(model: Architecture) -> int:
    return sum(rule.size for rule in rules(model))
