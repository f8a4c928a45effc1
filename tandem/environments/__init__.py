"""Adapters for other libraries' environments. Each has `items`, which lists its tasks, and an agent or a reward."""
