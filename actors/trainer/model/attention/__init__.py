"""Attention over a packed micro-batch. No kernel copies the keys of a shared prefix."""
