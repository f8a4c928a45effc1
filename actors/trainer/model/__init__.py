"""Megatron's GPT model, with our attention, experts and log-probs."""
