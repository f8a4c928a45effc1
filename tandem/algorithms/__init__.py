"""Advantages, losses and the learning rate, as pure functions."""
