"""The job: it owns the run, starts attempts, and tells the trainer and the session what to do next."""
