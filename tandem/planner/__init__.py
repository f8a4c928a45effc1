"""Chooses how a run's ranks and servers divide the cluster, and checks that they fit in memory."""
