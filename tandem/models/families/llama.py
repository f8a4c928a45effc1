"""Llama 2 and 3, and SmolLM2."""

from tandem.models.families.family import ATTENTION, MLP, Family

FAMILY = Family("Llama", ("llama",), "LlamaForCausalLM", lambda _: {}, ATTENTION, MLP)
