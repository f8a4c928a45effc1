"""Multi-turn rollouts: an episode's tokens, the `Talk` and the endpoint that agents use, and example agents."""
