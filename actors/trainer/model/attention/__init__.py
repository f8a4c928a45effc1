"""Attention over a pack. No kernel copies the keys of a shared prefix."""
