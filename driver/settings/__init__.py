"""Reads a run's settings from YAML, flags, slime's flags and `.env`."""
