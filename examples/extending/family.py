"""Adds Mistral as a model family. Copy this file to tandem/models/families/mistral.py, and change nothing else.

A family says which kind of attention and MLP each layer has. The kinds, in tandem/models/layers/, bring the tensor
names for conversion and weight sync, the trainer's modules, and the memory estimates.
"""

from tandem.models.architecture import Layer
from tandem.models.family import Family
from tandem.models.fields import Fields
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.mlp import DenseMlp


def layer(config: Fields, number: int) -> Layer:
    # Refuse whatever these kinds can't compute. transformers takes a missing sliding_window for 4096.
    if (window := config.get("sliding_window", 4096)) is not None:
        raise config.error(f"sliding_window is {window!r}, but Tandem trains Mistral only with sliding_window null")
    return Layer(GroupedQueryAttention(), DenseMlp())


FAMILY = Family(name="Mistral", model_types=("mistral",), class_name="MistralForCausalLM", layer=layer)
