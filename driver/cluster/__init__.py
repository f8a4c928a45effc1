"""The Ray cluster: the head that belongs to this TANDEM_HOME, job submission, and the hardware on the nodes."""
