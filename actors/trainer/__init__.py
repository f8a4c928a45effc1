"""The Megatron trainer."""
