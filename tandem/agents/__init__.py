"""Samples of several turns: what an agent is given, and an example of one."""
