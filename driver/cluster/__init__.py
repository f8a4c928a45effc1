"""The Ray cluster: this home's head, job submission, and the hardware on the nodes."""
