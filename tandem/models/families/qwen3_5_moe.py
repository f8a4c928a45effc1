"""Qwen3.5 with a mixture of experts, and a gated shared expert, in every layer."""

from dataclasses import replace

from tandem.models.architecture import Layer
from tandem.models.families import qwen3_5
from tandem.models.family import Wrapper
from tandem.models.fields import Fields
from tandem.models.layers.mlp import Experts


def layer(config: Fields, number: int) -> Layer:
    experts = Experts(
        number=config.size("num_experts"),
        per_token=config.size("num_experts_per_tok"),
        ffn_size=config.size("moe_intermediate_size"),
        normalized=True,
        shared_size=config.size("shared_expert_intermediate_size"),
        shared_gate=True,
    )
    return Layer(qwen3_5.attention(config, number), experts)


FAMILY = replace(
    qwen3_5.FAMILY,
    name="Qwen3.5-MoE",
    model_types=("qwen3_5_moe_text",),
    class_name="Qwen3_5MoeForCausalLM",
    layer=layer,
    script_config=lambda flags: {
        "num_experts": flags["--num-experts"],
        "shared_expert_intermediate_size": flags["--moe-shared-expert-intermediate-size"],
    },
    defaults={**qwen3_5.DEFAULTS, "intermediate_size": 512},  # No layer has that size, but Megatron wants one.
    wrapper=Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", qwen3_5.with_vision),
)
