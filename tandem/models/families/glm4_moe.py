"""GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, after grouped-query attention with RoPE on half of each head."""

from tandem.models.architecture import Layer
from tandem.models.families import deepseek_v3
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp

DEFAULTS = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
DEFAULTS |= {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}


def layer(config: Fields, number: int) -> Layer:
    attention = GroupedQueryAttention(qkv_bias=config.switch("attention_bias"), qk_norm=config.switch("use_qk_norm"))
    is_dense = number < config.size("first_k_dense_replace", 1, least=0)
    return Layer(attention, DenseMlp() if is_dense else deepseek_v3.experts(config))


FAMILY = Family(
    name="GLM-4.5",
    model_types=("glm4_moe",),
    class_name="Glm4MoeForCausalLM",
    layer=layer,
    sizes=lambda config: {"copied": deepseek_v3.draft_layers(config)},
    required={},
    script_config=deepseek_v3.experts_of_script,
    defaults=DEFAULTS,
)
