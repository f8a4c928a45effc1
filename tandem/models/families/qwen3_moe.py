"""Qwen3 with a mixture of experts."""

from collections.abc import Mapping
from typing import Any

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp, Experts


def layer(config: Fields, number: int) -> Layer:
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise config.error(f"mlp_only_layers should be a list, but is {dense!r}")
    experts = Experts(
        number=config.size("num_experts", config.get("num_local_experts")),
        per_token=config.size("num_experts_per_tok"),
        ffn_size=config.size("moe_intermediate_size"),
        normalized=config.switch("norm_topk_prob"),
    )
    return Layer(GroupedQueryAttention(qk_norm=True), DenseMlp() if (number + 1) % step or number in dense else experts)


def script_config(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {"num_experts": flags["--num-experts"], "norm_topk_prob": True}


FAMILY = Family("Qwen3-MoE", ("qwen3_moe",), "Qwen3MoeForCausalLM", layer, script_config=script_config)
