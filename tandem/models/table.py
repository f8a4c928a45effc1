"""A model's tensor table: a Rule for each of Megatron's tensors. Conversion, export and weight sync all read it."""

import math
from dataclasses import replace
from functools import cache

from tandem.models.architecture import Architecture, Layer
from tandem.models.layers.mlp import EXPERT_BIAS
from tandem.models.rule import Rule, Shape

VOCABULARY_MULTIPLE = 128

FP8_MATRIX, FP8_SCALE, FP8_BLOCK = "_proj.weight", "_scale_inv", 128
"""In the dtype `fp8`, a layer's matrices have a scale for each square block, and the other tensors stay bfloat16."""


@cache
def rules(model: Architecture) -> list[Rule]:
    """The table, in the order in which weights are sent and written."""
    of_modules = list(model.modules.rules if model.modules else ())
    if model.is_generic:
        return of_modules
    vocabulary, is_wrapped = (model.vocab_size, model.hidden_size), model.prefix != "model."
    table = [Rule("embedding.word_embeddings.weight", {model.embedding_name: vocabulary}, "vocabulary")]
    for number, layer in enumerate(model.layers):
        for rule in layer_rules(model, layer):
            parts = {f"{model.prefix}layers.{number}.{name}": shape for name, shape in rule.parts.items()}
            loaded_as = (f"model.language_model.layers.{number}.{name}" for name in rule.parts if is_wrapped)
            table.append(replace(rule, parts=parts, layer=number, loaded_as=tuple(loaded_as)))
    table += model.norm_rules("decoder.final_layernorm.weight", f"{model.prefix}norm")
    table += [Rule("output_layer.weight", {model.head_name: vocabulary}, "vocabulary")] * (not model.tied_embeddings)
    return table + of_modules


@cache
def layer_rules(model: Architecture, layer: Layer) -> list[Rule]:
    """A layer's tensors, named within the layer."""
    return [
        *layer.attention.rules(model),
        *model.norm_rules("self_attention.post_layernorm.weight", model.norms.after_attention),
        *layer.mlp.rules(model),
        *model.norm_rules("mlp.post_layernorm.weight", model.norms.after_mlp),
    ]


@cache
def rules_by_part(model: Architecture) -> dict[str, Rule]:
    return {name: rule for rule in rules(model) for name in rule.parts}


@cache
def critic_rules(model: Architecture) -> list[Rule]:
    """A critic has a value head in place of the output layer, as transformers' token classifiers do."""
    return [*(rule for rule in rules(model) if model.head_name not in rule.parts), *value_head_rules(model)]


@cache
def value_head_rules(model: Architecture) -> list[Rule]:
    shapes = {"weight": (1, model.hidden_size), "bias": (1,)}
    return [Rule(f"value_head.{name}", {f"score.{name}": shape}) for name, shape in shapes.items()]


def tensor_shapes(model: Architecture) -> dict[str, Shape]:
    """The shape of every tensor of the model, by its Hugging Face name."""
    return {name: shape for rule in rules(model) for name, shape in rule.parts.items()}


def tensor_dtype(name: str, dtype: str) -> str:
    """The router's bias is float32 in any model, since its entries differ by less than bfloat16 can resolve."""
    if name.endswith((EXPERT_BIAS, FP8_SCALE)):
        return "float32"
    return dtype if dtype != "fp8" else "float8_e4m3fn" if name.endswith(FP8_MATRIX) else "bfloat16"


def padded_vocabulary(model: Architecture, tp: int) -> int:
    """The trainer's vocabulary size, padded so that each rank's slice suits a GPU's matrix units."""
    return model.vocab_size + -model.vocab_size % math.lcm(VOCABULARY_MULTIPLE, 8 * tp)


def num_parameters(model: Architecture) -> int:
    return sum(rule.size for rule in rules(model))
