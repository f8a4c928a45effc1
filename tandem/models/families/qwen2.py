"""Qwen2 and Qwen2.5: Llama, with a bias on queries, keys and values whatever `attention_bias` says."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp

LAYER = Layer(GroupedQueryAttention(qkv_bias=True), DenseMlp())
FAMILY = Family("Qwen2", ("qwen2",), "Qwen2ForCausalLM", lambda *_: LAYER, required={})
