"""Reads data sets, renders their rows into prompt tokens, and decides the order in which prompts are drawn."""
