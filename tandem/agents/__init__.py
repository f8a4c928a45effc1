"""Multi-turn rollouts: the `Talk` that an agent is given, and an example agent."""
