"""Qwen3: Llama, with a norm on each query and key head."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp

LAYER = Layer(GroupedQueryAttention(qk_norm=True), DenseMlp())
FAMILY = Family(
    "Qwen3", ("qwen3",), "Qwen3ForCausalLM", lambda *_: LAYER, lambda read: {"head_size": read.size("head_dim", 128)}
)
