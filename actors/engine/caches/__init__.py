"""The embedded engine's KV caches."""
