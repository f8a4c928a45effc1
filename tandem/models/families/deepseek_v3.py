"""DeepSeek-V3, Moonlight and Kimi-K2: latent attention, shared experts, and a bias on the choice of experts."""

from collections.abc import Mapping
from typing import Any

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import LatentAttention
from tandem.models.layers.mlp import DenseMlp, Experts

AS_PUBLISHED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""transformers assumes these values, while SGLang reads them from the config."""
REQUIRED = AS_PUBLISHED | {"attention_bias": False, "rope_interleave": True}


def attention(config: Fields) -> LatentAttention:
    return LatentAttention(config.size("q_lora_rank", 0, least=0), config.size("kv_lora_rank"))


def experts(config: Fields) -> Experts:
    return Experts(
        number=config.size("n_routed_experts"),
        per_token=config.size("num_experts_per_tok"),
        ffn_size=config.size("moe_intermediate_size"),
        normalized=config.switch("norm_topk_prob", True),
        score="sigmoid",
        biased=True,
        scale=config.number("routed_scaling_factor", 2.5),
        num_groups=config.size("n_group", 8),
        groups_per_token=config.size("topk_group", 4),
        shared_size=config.size("moe_intermediate_size") * config.size("n_shared_experts", 1, least=0),
    )


def layer(config: Fields, number: int) -> Layer:
    is_dense, sparse = number < config.size("first_k_dense_replace", 3, least=0), experts(config)
    return Layer(attention(config), DenseMlp() if is_dense else sparse)


def draft_layers(config: Fields) -> tuple[str, ...]:
    """The layers for multi-token prediction are stored after the last layer."""
    number = config.size("num_nextn_predict_layers", config.get("num_mtp_layers", 1), least=0)
    return tuple(f"model.layers.{config.size('num_hidden_layers') + each}." for each in range(min(number, 64)))


def sizes(config: Fields) -> dict[str, Any]:
    config.require("num_key_value_heads", config.size("num_attention_heads"))
    return {
        "head_size": config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim"),
        "rope_size": config.size("qk_rope_head_dim"),
        "value_size": config.size("v_head_dim"),
        "copied": draft_layers(config),
    }


def experts_of_script(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "n_routed_experts": flags["--num-experts"],
        "n_shared_experts": flags["--moe-shared-expert-intermediate-size"] // flags["--moe-ffn-hidden-size"],
        "first_k_dense_replace": flags["--moe-layer-freq"].count(0),
    }


def script_config(flags: Mapping[str, Any]) -> dict[str, Any]:
    attention = {"q_lora_rank": flags.get("--q-lora-rank"), "num_key_value_heads": flags["--num-attention-heads"]}
    return AS_PUBLISHED | attention | experts_of_script(flags)


FAMILY = Family(
    "DeepSeek-V3", ("deepseek_v3", "kimi_k2"), "DeepseekV3ForCausalLM", layer, sizes, REQUIRED, script_config
)
