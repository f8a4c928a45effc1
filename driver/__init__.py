"""From a command line to a running job. Never imports torch."""
