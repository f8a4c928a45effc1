"""Qwen3 with a mixture of experts."""

from typing import Any

from tandem.models.architecture import Experts
from tandem.models.families.family import EXPERTS, MLP, Family
from tandem.models.families.qwen3 import FAMILY as QWEN3
from tandem.models.fields import Fields


def read(config: Fields) -> dict[str, Any]:
    every, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise config.error(f"mlp_only_layers should be a list, but is {dense!r}")
    experts = Experts(
        layers=tuple(
            layer for layer in range(every - 1, config.size("num_hidden_layers"), every) if layer not in dense
        ),
        number=config.size("num_experts", config.get("num_local_experts")),
        per_token=config.size("num_experts_per_tok"),
        ffn_size=config.size("moe_intermediate_size"),
        normalized=config.switch("norm_topk_prob"),
    )
    return {"qk_norm": True, "experts": experts if experts.layers else None}


FAMILY = Family("Qwen3-MoE", ("qwen3_moe",), "Qwen3MoeForCausalLM", read, QWEN3.attention, MLP, EXPERTS)
