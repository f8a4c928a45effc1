"""Paths, files, processes, the environment and errors: what every other package stands on."""
