"""Sends weights to the servers: by broadcast, by memory handles, or through the disk."""
