"""GLM-4.7-Flash: DeepSeek-V3, with other defaults and another way to say which layers have experts."""

from dataclasses import replace

from tandem.models.architecture import Layer
from tandem.models.families import deepseek_v3
from tandem.models.fields import Fields
from tandem.models.layers.mlp import DenseMlp

DEFAULTS = {"rms_norm_eps": 1e-5, "q_lora_rank": 768, "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1}


def layer(config: Fields, number: int) -> Layer:
    kind = config.choice("mlp_layer_types", number, ("dense", "sparse"), "sparse" if number else "dense")
    return Layer(deepseek_v3.attention(config), DenseMlp() if kind == "dense" else deepseek_v3.experts(config))


FAMILY = replace(
    deepseek_v3.FAMILY,
    name="GLM-4.7-Flash",
    model_types=("glm4_moe_lite",),
    class_name="Glm4MoeLiteForCausalLM",
    layer=layer,
    defaults=DEFAULTS,
)
