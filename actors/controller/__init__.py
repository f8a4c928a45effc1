"""The controller of a Ray job: it owns the run, starts attempts, and drives the trainer and the session."""
