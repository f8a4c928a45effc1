"""Qwen3: Llama, with a norm on each head's query and key."""

from typing import Any

from tandem.models.families.family import ATTENTION, MLP, Entry, Family
from tandem.models.fields import Fields

HEAD_NORMS = (
    Entry("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "head"}),
    Entry("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "head"}),
)


def read(config: Fields) -> dict[str, Any]:
    return {"qk_norm": True, "head_size": config.size("head_dim", 128)}


FAMILY = Family("Qwen3", ("qwen3",), "Qwen3ForCausalLM", read, (*ATTENTION, *HEAD_NORMS), MLP)
