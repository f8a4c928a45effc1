"""Places actors on a Ray cluster, assigns GPUs to them, and makes typed calls to them."""
