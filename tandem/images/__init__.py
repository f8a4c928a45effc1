"""Images: where a run stores them, and how they lie in messages and among tokens."""
