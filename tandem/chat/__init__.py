"""Turns conversations into tokens and back, with a model's tokenizer and chat template."""
