"""Looks at finished batches: which samples to train on, their metrics, and what to warn of or stop for."""
