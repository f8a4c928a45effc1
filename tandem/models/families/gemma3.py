"""Gemma 3: sliding windows with a RoPE of their own, GELU, scaled embeddings, and four norms of 1 + weight."""

from typing import Any

from tandem.models.architecture import Layer
from tandem.models.family import Family, Wrapper
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.kind import Norms
from tandem.models.layers.mlp import DenseMlp
from tandem.models.rope import sliding_rope

NORMS = Norms(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    zero_centered=True,
)
REQUIRED: dict[str, object] = dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"))
REQUIRED |= {"attention_bias": False, "use_bidirectional_attention": False, "hidden_activation": "gelu_pytorch_tanh"}
DEFAULTS = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS |= {
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 10**6,
    "tie_word_embeddings": True,
}


def layer(config: Fields, number: int) -> Layer:
    window = config.window(number, config.size("sliding_window_pattern", 6))
    rope = sliding_rope(config, config.number("rope_local_base_freq", 10000)) if window else None
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    attention = GroupedQueryAttention(qk_norm=True, window=window, rope=rope, scale=scale)
    return Layer(attention, DenseMlp("gelu_pytorch_tanh"))


def with_vision(config: Fields) -> dict[str, Any]:
    """The vision tower is only copied, since an image's tokens attend to later ones, which our kernels can't do."""
    return {
        "prefix": "language_model.model.",
        "head_name": "language_model.lm_head.weight",
        "copied": ("vision_tower.", "multi_modal_projector."),
        "has_known_names": False,
    }


FAMILY = Family(
    name="Gemma 3",
    model_types=("gemma3_text",),
    class_name="Gemma3ForCausalLM",
    layer=layer,
    sizes=lambda config: {"norms": NORMS, "embedding_scale": config.size("hidden_size") ** 0.5},
    required=REQUIRED,
    defaults=DEFAULTS,
    wrapper=Wrapper("gemma3", "Gemma3ForConditionalGeneration", with_vision),
)
