"""Weights between Hugging Face files, Megatron parameters and servers."""
