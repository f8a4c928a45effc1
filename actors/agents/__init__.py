"""The processes that run users' agents, and the session's pool of them."""
