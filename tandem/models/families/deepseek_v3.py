"""DeepSeek-V3, Moonlight and Kimi-K2: latent attention, shared experts, and a bias on the choice of experts."""

from typing import Any

from tandem.models.architecture import Experts, Latent
from tandem.models.families.family import ATTENTION_OUTPUT, EXPERTS, MLP, Entry, Family, swiglu
from tandem.models.fields import Fields

AS_PUBLISHED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""transformers takes these for granted, and SGLang reads them from the config."""


def _attention(ours: str, theirs: str, dimensions: str, *, split: bool = True) -> Entry:
    return Entry(f"self_attention.{ours}", {f"self_attn.{theirs}.weight": dimensions}, "rows" if split else None)


LATENT_ATTENTION = (
    Entry("input_layernorm.weight", {"input_layernorm.weight": "hidden"}),
    _attention("linear_q_proj.weight", "q_proj", "plain_queries hidden"),
    _attention("linear_q_down_proj.weight", "q_a_proj", "query_rank hidden", split=False),
    _attention("linear_kv_down_proj.weight", "kv_a_proj_with_mqa", "kv_rank_and_rope hidden", split=False),
    _attention("linear_q_up_proj.layer_norm_weight", "q_a_layernorm", "query_rank", split=False),
    _attention("linear_q_up_proj.weight", "q_b_proj", "queries query_rank"),
    _attention("linear_kv_up_proj.layer_norm_weight", "kv_a_layernorm", "kv_rank", split=False),
    _attention("linear_kv_up_proj.weight", "kv_b_proj", "keys_and_values kv_rank"),
    ATTENTION_OUTPUT,
)
BIAS = Entry("mlp.router.expert_bias", {"mlp.gate.e_score_correction_bias": "experts"})
SHARED = swiglu("mlp.shared_experts", "mlp.shared_experts", "shared_ffn")


def read(config: Fields) -> dict[str, Any]:
    num_heads, expert_size = config.size("num_attention_heads"), config.size("moe_intermediate_size")
    for name, value in (AS_PUBLISHED | {"rope_interleave": True, "num_key_value_heads": num_heads}).items():
        config.require(name, value)
    latent = Latent(
        query_rank=config.size("q_lora_rank", 0, least=0),
        kv_rank=config.size("kv_lora_rank"),
        rope_size=config.size("qk_rope_head_dim"),
        value_size=config.size("v_head_dim"),
    )
    experts = Experts(
        layers=tuple(range(config.size("first_k_dense_replace", 3, least=0), config.size("num_hidden_layers"))),
        number=config.size("n_routed_experts"),
        per_token=config.size("num_experts_per_tok"),
        ffn_size=expert_size,
        normalized=config.switch("norm_topk_prob", True),
        score="sigmoid",
        biased=True,
        scale=config.number("routed_scaling_factor", 2.5),
        num_groups=config.size("n_group", 8),
        groups_per_token=config.size("topk_group", 4),
        shared_size=expert_size * config.size("n_shared_experts", 1, least=0),
    )
    return {
        "head_size": config.size("qk_nope_head_dim") + latent.rope_size,
        "latent": latent,
        "experts": experts if experts.layers else None,
        "num_draft_layers": config.size("num_nextn_predict_layers", config.get("num_mtp_layers", 1), least=0),
    }


FAMILY = Family(
    "DeepSeek-V3",
    ("deepseek_v3", "kimi_k2"),
    "DeepseekV3ForCausalLM",
    read,
    LATENT_ATTENTION,
    MLP,
    (*EXPERTS, BIAS, *SHARED),
)
