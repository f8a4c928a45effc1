"""The run folder and its contents: the record, journal, checkpoints, metrics and heartbeats."""
