"""What every node of a launched job runs: the first starts Ray's head and the driver, and the others join it."""
