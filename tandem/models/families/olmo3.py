"""OLMo 3: norms only after attention and MLP, one norm over all query heads and one over all keys, and windows."""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.kind import Norms
from tandem.models.layers.mlp import DenseMlp
from tandem.models.rope import sliding_rope

NORMS = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
BASE = 500000
"""transformers gives the windows this base, and not `rope_theta`, unless `rope_parameters` has an entry for them."""
DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": BASE}


def layer(config: Fields, number: int) -> Layer:
    rope = sliding_rope(config, BASE) if (window := config.window(number, full_every=4)) else None
    return Layer(GroupedQueryAttention(qk_norm=True, norm_spans_heads=True, window=window, rope=rope), DenseMlp())


FAMILY = Family("OLMo 3", ("olmo3",), "Olmo3ForCausalLM", layer, lambda _: {"norms": NORMS}, defaults=DEFAULTS)
