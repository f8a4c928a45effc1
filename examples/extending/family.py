"""Adds Ministral as a model family. Copy this file to tandem/models/families/ministral.py, and change nothing else.

A family says which kind of attention and MLP each layer has. The kinds, in tandem/models/layers/, bring the tensor
names for conversion and weight sync, the trainer's modules, and the memory estimates.
"""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp


def layer(config: Fields, number: int) -> Layer:
    kinds = "sliding_attention", "full_attention"
    slides = config.choice("layer_types", number, kinds, default=kinds[0]) == kinds[0] and config.get("sliding_window")
    return Layer(GroupedQueryAttention(window=config.size("sliding_window") if slides else None), DenseMlp())


FAMILY = Family(
    name="Ministral",
    model_types=("ministral",),
    class_name="MinistralForCausalLM",
    layer=layer,
    defaults={"sliding_window": 4096},  # What transformers assumes if config.json leaves it out.
)
