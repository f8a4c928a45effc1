"""The inference servers: their processes, their health, and the client that talks to them."""
