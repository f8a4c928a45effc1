"""Llama 2 and 3, and SmolLM2."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp

FAMILY = Family("Llama", ("llama",), "LlamaForCausalLM", lambda *_: Layer(GroupedQueryAttention(), DenseMlp()))
