"""Qwen2 and Qwen2.5: Llama, with a bias on queries, keys and values."""

from tandem.models.families.family import ATTENTION, MLP, Entry, Family

BIAS = Entry(
    "self_attention.linear_qkv.bias",
    {"self_attn.q_proj.bias": "queries", "self_attn.k_proj.bias": "keys", "self_attn.v_proj.bias": "keys"},
    "heads",
)

FAMILY = Family("Qwen2", ("qwen2",), "Qwen2ForCausalLM", lambda _: {"qkv_bias": True}, (*ATTENTION, BIAS), MLP)
