"""Places actors on a Ray cluster, gives them GPUs, and waits for their calls."""
