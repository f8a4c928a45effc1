"""The rollout side of a run: the session, which turns prompts into scored and journalled batches."""
