"""Mistral: Llama, with an optional sliding window in every layer."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp


def layer(config: Fields, number: int) -> Layer:
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return Layer(GroupedQueryAttention(window=window), DenseMlp())


DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8}
FAMILY = Family("Mistral", ("mistral",), "MistralForCausalLM", layer, required={"layer_types": None}, defaults=DEFAULTS)
