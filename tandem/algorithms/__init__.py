"""From rewards to a loss, as pure functions."""
