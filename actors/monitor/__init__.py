"""Reports on a run while it trains: each step's log line and timings, W&B, and uploads to the Hub."""
