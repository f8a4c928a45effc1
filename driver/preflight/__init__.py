"""Finds mistakes before anything starts: in the settings, data, reward, servers and packages."""
