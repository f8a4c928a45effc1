"""The session that turns prompts into scored samples, and the keepers of the servers."""
