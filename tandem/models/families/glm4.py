"""GLM-4-0414: norms after attention and MLP too, and an interleaved RoPE on half of each head."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.kind import Norms
from tandem.models.layers.mlp import DenseMlp

NORMS = Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
DEFAULTS = {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5}


def layer(config: Fields, number: int) -> Layer:
    attention = GroupedQueryAttention(qkv_bias=config.switch("attention_bias", True), interleaved=True)
    return Layer(attention, DenseMlp(stored_fused=True))


FAMILY = Family("GLM-4", ("glm4",), "Glm4ForCausalLM", layer, lambda _: {"norms": NORMS}, {}, defaults=DEFAULTS)
