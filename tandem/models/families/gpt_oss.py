"""gpt-oss: attention sinks, a window in every other layer, and biases throughout."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields, NoFamily
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import ClampedExperts

DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000}


def layer(config: Fields, number: int) -> Layer:
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        raise NoFamily("it leaves its RoPE scaling to transformers")
    bias, window = config.switch("attention_bias", True), config.window(number, full_every=2)
    experts = ClampedExperts(
        number=config.size("num_local_experts"),
        per_token=config.size("num_experts_per_tok", 4),
        ffn_size=config.size("intermediate_size"),
        normalized=True,
        alpha=config.number("swiglu_alpha", 1.702),
        limit=config.number("swiglu_limit", 7.0),
    )
    return Layer(GroupedQueryAttention(qkv_bias=bias, output_bias=bias, window=window, sinks=True), experts)


FAMILY = Family(
    name="gpt-oss",
    model_types=("gpt_oss",),
    class_name="GptOssForCausalLM",
    layer=layer,
    sizes=lambda _: {"has_known_names": False},
    required={},
    script_config=lambda flags: {"num_local_experts": flags["--num-experts"]},
    defaults=DEFAULTS,
)
