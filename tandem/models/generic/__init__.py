"""Models that have no family, and train through transformers' own module."""
