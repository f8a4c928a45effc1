"""Moves weights between Hugging Face files, Megatron's parameters and rollout servers."""
